"""`doctor` finds NVIDIA's wheels that have overwritten each other."""

from importlib.metadata import distributions

from fullres.tools.doctor.cuda_wheels import examine


def install(site, name, path, content):
    (file := site / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content)
    (info := site / f"{name.replace('-', '_')}-9.1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 9.1\n")
    (info / "RECORD").write_text(f"{path},,{len(content)}\n")


def test_the_overwritten_wheel_is_named(tmp_path):
    install(tmp_path, "nvidia-cudnn-cu12", "nvidia/cudnn/lib/libcudnn.so.9", "for 12")
    install(tmp_path, "nvidia-cublas", "nvidia/cu13/lib/libcublas.so.13", "apart")
    assert not list(examine(distributions(path=[str(tmp_path)])))
    install(tmp_path, "nvidia-cudnn-cu13", "nvidia/cudnn/lib/libcudnn.so.9", "for CUDA 13")
    (finding,) = examine(distributions(path=[str(tmp_path)]))
    assert finding.is_problem
    assert finding.facts == {"overwritten": ["nvidia-cudnn-cu12"]}
    assert "--no-deps nvidia-cudnn-cu12==9.1`" in finding.text
