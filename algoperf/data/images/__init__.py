"""Finds, decodes and transforms images. This is the way of one JPEG into a batch:

1. At start-up, `listing.list_classes` lists the class folders for a `stores.FileStore`. TFDS
   records get a `stores.ShardStore` instead.
2. `source.ImageSource.plan` calls the store's `request`, which starts the download if the image is
   in a bucket. The plan is an `_ImageLoad`.
3. A loader thread calls that load. It waits for the request, and gets an `encoded.EncodedImage`,
   which says where the JPEG's bytes are.
4. `kernel.Kernel.load` decodes, crops, resizes and augments it in C, straight into the batch.
5. If the kernel is missing or declines the image, a `source._PillowJob` makes the same pixels with
   `transforms` and `randaugment`, usually in a worker process.
6. The batch goes to the device as uint8, where `normalise.Normalise` turns it into floats.
"""
