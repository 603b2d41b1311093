"""Tests what is particular to JAX: a failure on one of several hosts, Pathways, and profiling."""

import pytest

from tests import support

pytestmark = pytest.mark.slow


@pytest.mark.full
def test_an_error_on_one_host_ends_the_other_in_its_collective(run, tmp_path):
    path = support.write(
        tmp_path / "s.py",
        """
        from algoperf.algorithms.baselines.self_tuning.jax_nadamw_full_budget import *
        import jax as real_jax
        make_state = init_optimizer_state
        def init_optimizer_state(*arguments):
            state, step = make_state(*arguments)
            odd = real_jax.numpy.array(float("nan")), real_jax.random.key(0)
            return (state, step), odd
        step_on = update_params
        def update_params(optimizer_state, **arguments):
            inner, *rest = step_on(optimizer_state=optimizer_state[0], **arguments)
            return (inner, optimizer_state[1]), *rest
        def data_selection(workload, queue, state, params, model_state, point, step, rng):
            assert workload.metrics_logger is not None
            assert (real_jax.process_index(), step) != (1, 2), "bad luck"
            return next(queue)
        """,
    )
    flags = {"framework": "jax", "tuning_ruleset": "self", "max_global_steps": 50}
    result = run.as_ranks(2, expect=1, submission_path=path, **flags)
    assert "Rank 1 failed, so all ranks stop. AssertionError: bad luck" in result.err


def test_pathways_is_started_when_its_back_end_is_selected(run):
    target = f"grpc://127.0.0.1:{support.free_port()}"
    env = {"JAX_PLATFORMS": "proxy", "JAX_BACKEND_TARGET": target}
    env["IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"] = "true"  # The others need a cloud's service.
    env["PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS"] = "1"
    refusal = run.in_new_process(expect=2, framework="jax", env=env).err.splitlines()[-1]
    assert f"Pathways cannot be reached. Check JAX_BACKEND_TARGET, which is {target}" in refusal
    assert "known backends" not in refusal  # As JAX would say without pathwaysutils.
    assert "127.0.0.1" in refusal.partition("Unable to initialize")[2]


def test_a_range_of_steps_is_traced_off_the_clock_and_profiled(run):
    result = run(framework="jax", trace_steps="1:3", max_global_steps=5, profile=True)
    assert list(result.trial().with_name("traces").glob("of_trial_1/**/*.xplane.pb"))
    assert "Update parameters" in result.err
