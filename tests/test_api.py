import asyncio
import json

import pytest
import torch
from fresh_process import linux, measured
from harness import is_virtual

import fullres
from fullres.dispatch.session import Session
from fullres.sizes import GIB, MIB, format_size, parse_size


@pytest.mark.parametrize(
    ("spelling", "nbytes"),
    [
        (4096, 4096),
        ("4GiB", 4 * GIB),
        (" 4 GB", 4 * GIB),
        ("1.5g", 3 * GIB // 2),
        ("80%", 800),
        ("auto", 7),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes(spelling, nbytes):
    assert parse_size(spelling, "budget").resolve(total=1000, auto=7) == nbytes


def test_sizes_read_back():
    assert [format_size(n) for n in (12, 1536, 640 * MIB)] == ["12 bytes", "1.5 KiB", "640 MiB"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limit": "lots"}, "Cannot read budget 'lots'"),
        ({"limit": "1,5GB"}, "Cannot read budget"),
        ({"limit": -1}, "more than zero"),
        ({"limit": 0.8}, "no unit"),
        ({"limit": "120%"}, "cannot be '120%'"),
        ({"limit": True}, "Cannot read budget"),
        ({"limit": 4}, "at least 32MiB"),
        ({"tile": "auto"}, "Cannot read tile"),
        ({"host_limit": "x"}, "host limit"),
        ({"device": "gpu"}, "Unknown device 'gpu'"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"device": "mps"}, "cannot bound memory on 'mps'"),
        ({"spill_dir": __file__}, "Cannot write to the spill folder"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message):
    with pytest.raises(fullres.FullresError, match=message), fullres.budget(**arguments):
        pytest.fail("the budget was entered")


def test_as_a_decorator_it_reports_the_latest_call():
    run = fullres.budget("1GiB", device="cpu", tile="1KiB")

    @run
    def total(depth):
        return total(depth - 1) if depth else (torch.ones(2000) * 2).sum().item()

    with pytest.raises(fullres.FullresError, match="no report yet"):
        run.report()
    assert total(2) == total(0) == 4000
    assert run.report().ops_tiled == {"ones": 1, "mul": 1, "sum": 1}


def test_work_that_fits_is_left_alone():
    conv, x = torch.nn.Conv2d(3, 16, 3), torch.randn(1, 3, 300, 300)
    want = conv(x)
    with fullres.budget("8GiB", device="cpu") as run:
        got = conv(x)
    assert torch.equal(got, want)
    assert "nothing was tiled or spilled" in str(run.report())


def test_the_report_names_what_ran_untiled():
    with fullres.budget("1GiB", device="cpu", tile="1KiB") as run:
        (torch.ones(2000) * 2).sort()
    report = json.loads(json.dumps(run.report().to_json()))
    assert (report["format"], report["budget_bytes"], report["device"]) == (1, GIB, "cpu")
    (entry,) = report["ops_whole"]
    assert (entry["op"], entry["calls"], entry["largest_bytes"]) == ("sort", 1, 24_000)
    assert entry["where"].startswith(__file__)
    assert f"sort at {entry['where']}" in str(run.report())


def test_a_decorated_generator_runs_in_the_budget_and_its_consumer_does_not():
    run, log = fullres.budget("1GiB", device="cpu", tile="1KiB"), []

    @run
    def totals(factor):
        try:
            while factor:
                try:
                    factor = yield (torch.ones(2000) * factor).sum().item()
                except KeyError:
                    factor = -1
            return "done"
        finally:
            log.append(Session.current is not None)

    first, second = totals(2), totals(3)
    assert (next(first), next(second), first.send(5)) == (4000, 6000, 10000)
    assert (Session.current, run.report().ops_tiled["mul"]) == (None, 1)
    assert first.throw(KeyError()) == -2000
    with pytest.raises(StopIteration, match="done"):
        first.send(0)
    second.close()
    assert (log, run.report().failure) == ([True, True], None)


def test_decorated_coroutines_may_interleave():
    run = fullres.budget("1GiB", device="cpu", tile="1KiB")

    @run
    async def total(pauses):
        for _ in range(pauses):
            await asyncio.sleep(0)
        return is_virtual(torch.ones(2000) * 2)

    @run
    async def totals():
        for pauses in (0, 3):
            yield await total(pauses)

    async def main():
        return [*await asyncio.gather(total(1), total(4)), *[item async for item in totals()]]

    assert asyncio.run(main()) == [True] * 4
    assert Session.current is None


def test_only_an_error_of_its_own_counts_as_a_failure():
    run = fullres.budget("1GiB", device="cpu")
    try:
        raise torch.OutOfMemoryError("the first attempt")
    except torch.OutOfMemoryError:
        with run:
            torch.ones(1000).sum()
    assert run.report().failure is None
    with pytest.raises(KeyError), run:
        raise KeyError("inside")
    assert run.report().failure == "KeyError: 'inside'"


@linux
def test_one_activation_may_be_larger_than_the_budget():
    step = """
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU())
        model.append(nn.Conv2d(24, 1, 3))
        with {}:
            model(torch.rand(1, 3, 1200, 1200)).square().mean().backward()
        print(model[0].weight.grad.norm().item())
    """
    want, plain_peak = measured(step.format("torch.enable_grad()"))
    got, peak = measured(step.format("fullres.budget('96MiB', device='cpu')"))
    assert got == pytest.approx(want, rel=1e-2)
    assert peak <= 96 < plain_peak / 4


@pytest.mark.heavy
@pytest.mark.slow
@linux
def test_a_kernel_that_unfolds_its_input_stays_in_the_budget(monkeypatch):
    """oneDNN does so for a dilated weight gradient, on a CPU without AVX-512."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    (peak,) = measured("""
        model = nn.Sequential(nn.Conv2d(1, 16, 1), nn.Conv2d(16, 16, 5, dilation=2))
        with fullres.budget("96MiB", device="cpu", tile="4MiB"):
            model(torch.rand(1, 1, 700, 700)).square().mean().backward()
    """)
    assert peak <= 96


@pytest.mark.slow
@linux
def test_weights_and_optimiser_state_spill_when_they_must():
    *losses, peak = measured("""
        with fullres.budget("128MiB", device="cpu") as run:
            model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(16)])
            steps, x = torch.optim.Adam(model.parameters(), 1e-5), torch.randn(4, 1024)
            for _ in range(3):
                steps.zero_grad()
                loss = (model(x) - 1).square().mean()
                loss.backward()
                steps.step()
                print(loss.item())
            del model, steps, loss
    """)
    assert losses == sorted(set(losses), reverse=True)
    assert peak <= 128


@pytest.mark.slow
@linux
@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="older PyTorch")
def test_a_tensor_too_large_to_come_back_is_mapped_from_a_file():
    *values, peak = measured("""
        with fullres.budget("64MiB", device="cpu"):
            y = torch.arange(8000.0)[:, None] + torch.arange(8000.0)
        y[5, 5] += 1
        print(y[7999, 7999].item(), y.numpy()[5, 5])
    """)
    assert values == [15998, 11]
    assert peak <= 64
