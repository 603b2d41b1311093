// Tells a CPU build of torch that it has one CUDA device, whose streams do nothing.
// Autograd asks a tensor's device for its stream, also if the tensor is fake, and aborts without it.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

class AbsentGpu : public c10::impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  public:
    Device getDevice() const override { return Device(DeviceType::CUDA, 0); }
    Device exchangeDevice(Device) const override { return getDevice(); }
    Stream getStream(Device device) const noexcept override {
        return Stream(Stream::DEFAULT, device);
    }
    Stream exchangeStream(Stream stream) const noexcept override { return stream; }
    void block(void *, const Stream &) const override {}
    void record(void **, const Stream &, DeviceIndex, c10::EventFlag) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, AbsentGpu)

struct CUDAHooks : CUDAHooksInterface {
    explicit CUDAHooks(CUDAHooksArgs) {}
    bool isBuilt() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    void init() const override {}
};
REGISTER_CUDA_HOOKS(CUDAHooks);

} // namespace at
