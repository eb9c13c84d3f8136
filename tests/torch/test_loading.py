"""What importing the package does, and how the shim gets built."""


def test_importing_starts_and_compiles_nothing(run_script, tmp_path):
    done = run_script(
        """
        import os, sys
        import ovd._core
        assert "torch" not in sys.modules
        import torch

        threads = os.listdir("/proc/self/task")
        import ovd.torch
        assert os.listdir("/proc/self/task") == threads
        assert "torch._dynamo" not in sys.modules
        assert "transformers" not in sys.modules
        assert not torch.cuda.is_initialized()
        assert "libovd" not in open("/proc/self/maps").read()
        assert ovd.torch.stats()["rms_norm"]["stock"] == 0
        """,
        env={"OVD_CACHE": str(tmp_path / "cache")},
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert not (tmp_path / "cache").exists()


def test_a_compiled_graph_can_be_the_first_use(run_script):
    done = run_script(
        """
        import torch, ovd.torch

        norm = torch.compile(ovd.torch.rms_norm, fullgraph=True, backend="aot_eager")
        print(norm(torch.full((2,), 3.0), eps=0.0).tolist())
        """
    )
    assert done.stdout == "[1.0, 1.0]\n", done.stderr


def test_without_a_compiler_the_job_runs_stock(run_script, tmp_path):
    done = run_script(
        """
        import torch, ovd.torch

        ovd.torch.enable()
        x = torch.ones(2)
        assert not ovd.torch.warm(lambda: print(torch.rms_norm(x, (2,), eps=0).tolist()))
        try:
            ovd.torch.rms_norm(x)
        except RuntimeError as error:
            print(error)
        """,
        env={"OVD_CACHE": str(tmp_path / "cache"), "CXX": "no-such-compiler"},
    )
    assert done.returncode == 0
    assert done.stdout.startswith("[1.0, 1.0]\novd cannot start its PyTorch shim")
    assert done.stderr.count("no-such-compiler") == 1
