"""patch_new_models(), on models that are not transformers' own."""

import json
import textwrap

from harness import both_backends

NORM = """
import torch

class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.rand(64))

    def forward(self, x):
        return self.scale * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()
"""
START = """
import json, sys, torch, ovd.torch
from ovd.torch import _autopatch, _native
_autopatch.patch_new_models()
"""


@both_backends
def test_a_hand_written_model(run_script, shared_daemon, device):
    source = """
        model = torch.nn.Sequential(Norm(), torch.nn.LayerNorm(64), torch.nn.RMSNorm(64))
        model.nothing = None
        started = [_native.loaded(), torch.cuda.is_initialized(), "transformers" in sys.modules]
        x = torch.randn(4, 64, device=sys.argv[1])
        y = model.to(x.device)(x)
        patched = ovd.torch.unpatch(model)
        torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-5)
        print(json.dumps([any(started), patched, ovd.torch.stats()["rms_norm"]["leased"]]))
    """
    done = run_script(START + NORM + textwrap.dedent(source), shared_daemon, device)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [False, ["0", "2"], 2]


def test_remote_code(run_script, shared_daemon, tmp_path):
    model = """
        import transformers

        class Config(transformers.PretrainedConfig):
            model_type = "remote"

        class Model(transformers.PreTrainedModel):
            config_class = Config

            def __init__(self, config):
                super().__init__(config)
                self.norm = Norm()
                self.post_init()
    """
    folder = tmp_path / "remote"
    folder.mkdir()
    (folder / "modeling.py").write_text(NORM + textwrap.dedent(model))
    classes = {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "remote", "auto_map": classes}))
    source = """
        from transformers import AutoConfig, AutoModel
        config = AutoConfig.from_pretrained("remote", trust_remote_code=True)
        AutoModel.from_config(config, trust_remote_code=True).norm(torch.ones(4, 64))
        print(ovd.torch.stats()["rms_norm"]["leased"])
    """
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    done = run_script(START + textwrap.dedent(source), shared_daemon, env=env)
    assert done.stdout == "1\n", done.stderr
    assert "ovd: Model: patched 1 of 1 RMSNorm modules\n" in done.stderr


def test_a_script_module_compiles_and_a_slice_undoes_no_unpatch(run_script):
    source = """
        class Net(torch.jit.ScriptModule):
            def __init__(self):
                super().__init__()
                self.body = torch.nn.Sequential(torch.nn.RMSNorm(64))

            @torch.jit.script_method
            def forward(self, x):
                return self.body(x)

        model = torch.nn.Sequential(Norm(), Norm())
        print(ovd.torch.unpatch(model), ovd.torch.unpatch(model[:1]), Net()(torch.ones(64)).shape)
    """
    done = run_script(START + NORM + textwrap.dedent(source))
    assert done.stdout == "['0', '1'] [] torch.Size([64])\n", done.stderr
