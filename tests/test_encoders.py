import argparse
import logging
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from helpers import tissue

from pleo_stage.files import InputError
from pleo_stage.nets import devices
from pleo_stage.nets.cpu_resnets import CpuResNet, quickest_encoder
from pleo_stage.nets.encoder_lookup import ENCODERS, find_encoder
from pleo_stage.nets.encoders import Encoder, save_encoder
from pleo_stage.nets.weights import read_tensors
from pleo_stage.settings import FinetuneSettings
from pleo_stage.stage.bracs_ft import PatchClassifier

PATCHES = np.stack([tissue(224, seed=seed) for seed in range(2)])
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU, "mlp_ratio": 5.33334}
UNI2 = {"depth": 24, "num_heads": 24, "embed_dim": 1536, "reg_tokens": 8, "no_embed_class": True, **SWIGLU}


def placeholder_weights(network):
    """Every weight of a network on the meta device, as views of one number: a tiny file with the real shapes."""
    return {key: torch.tensor(0.001).expand(value.shape) for key, value in network.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "architecture", "options", "width", "millions"),
    [
        ("uni", "vit_large_patch16_224", {}, 1024, 303),
        ("uni2-h", "vit_giant_patch14_224", UNI2, 1536, 681),
        ("h-optimus-0", "vit_giant_patch14_reg4_dinov2", {}, 1536, 1135),
    ],
)
def test_gated_architectures_load_strictly(tmp_path, name, architecture, options, width, millions):
    with torch.device("meta"):
        network = timm.create_model(architecture, img_size=224, init_values=1e-5, num_classes=0, **options)
    weights = placeholder_weights(network)
    torch.save(weights, path := tmp_path / "pytorch_model.bin")
    encoder = Encoder(find_encoder(str(path)))
    assert encoder.spec.source == ENCODERS[name].source and encoder.network.global_pool == "token"
    assert round(sum(p.numel() for p in encoder.parameters()) / 1e6) == millions
    assert np.isfinite(features := encoder.encode(PATCHES[:1])).all() and features.shape == (1, width)
    torch.save({key: value for key, value in weights.items() if ".ls1." not in key}, path)
    with pytest.raises(InputError, match="missing: blocks.0.ls1.gamma"):
        Encoder(find_encoder(f"{name}={path}"))


def test_phikon_v2_gives_the_class_token(tmp_path):
    config = transformers.Dinov2Config(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, patch_size=16)
    network = transformers.Dinov2Model(config).eval()
    network.save_pretrained(tmp_path)
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    with torch.no_grad():
        expected = network(((torch.tensor(PATCHES[:1]) / 255 - mean) / std).permute(0, 3, 1, 2)).last_hidden_state[:, 0]
    assert np.allclose(Encoder(find_encoder(f"phikon-v2={tmp_path}")).encode(PATCHES[:1]), expected, atol=1e-3)
    config.num_hidden_layers = 25
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="lacks encoder.layer.24"):
        Encoder(find_encoder(f"phikon-v2={tmp_path}"))


def test_ciga_checkpoint_is_unwrapped_and_fed_with_halves(tmp_path):
    network = torchvision.models.resnet18().eval()
    torch.save({"state_dict": {f"model.resnet.{k}": v for k, v in network.state_dict().items()}}, tmp_path / "c.ckpt")
    network.fc = torch.nn.Identity()
    expected = network(torch.tensor(PATCHES).permute(0, 3, 1, 2) / 127.5 - 1).detach()
    assert np.allclose(
        Encoder(find_encoder(str(tmp_path / "c.ckpt"))).frozen("cpu", "float32").encode(PATCHES),
        expected,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("name", "grey"), [("uni", 0.0741), ("phikon-v2", 0.0741), ("h-optimus-0", -0.9688), ("ciga-resnet18", 0.0039)]
)
def test_input_statistics(monkeypatch, name, grey):
    seen = []

    def network(x=None, pixel_values=None):
        seen.append(pixel_values if x is None else x)
        return SimpleNamespace(last_hidden_state=torch.zeros(1, 1, 1))

    monkeypatch.setattr("pleo_stage.nets.encoders.load_network", lambda _: network)
    Encoder(ENCODERS[name])(torch.full((1, 3, 4, 4), 128, dtype=torch.uint8))
    assert seen[0][0, 0].mean() == pytest.approx(grey, abs=1e-4)


@pytest.mark.parametrize("name", ["resnet50", "dinov2-small"])
def test_quick_features_keep_a_cosine_of_0_999(name):
    plain = Encoder(find_encoder(name)).encode(PATCHES)
    quick = Encoder(find_encoder(name)).frozen().encode(PATCHES)
    assert torch.cosine_similarity(torch.tensor(plain), torch.tensor(quick)).min() >= 0.999


def test_onnx_runtime_gives_pytorchs_features_and_keeps_only_published_encoders(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda name: tmp_path / "assets")
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: False)
    published = find_encoder("resnet50")
    for patches in (PATCHES, PATCHES[:1, :100, :75]):
        quick = quickest_encoder(published)
        assert isinstance(quick, CpuResNet)
        assert np.allclose(quick.encode(patches), Encoder(published).encode(patches), atol=1e-4)
    own = Encoder(find_encoder("resnet18"))
    own.network.conv1.weight.data *= 0.5
    save_encoder(own, tmp_path / "own", "own")
    quick = quickest_encoder(find_encoder(str(tmp_path / "own")))
    assert np.allclose(quick.encode(PATCHES), own.encode(PATCHES), atol=1e-4)
    assert len(list((tmp_path / "assets").iterdir())) == 1


def test_a_timm_name_and_a_module_prefix_give_timms_own_features(tmp_path):
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    torch.save({f"module.{key}": value for key, value in network.state_dict().items()}, tmp_path / "w.pth")
    mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = network(((torch.tensor(PATCHES) / 255 - mean) / std).permute(0, 3, 1, 2)).detach()
    for name in ("resnet18.a1_in1k", str(tmp_path / "w.pth")):
        assert np.allclose(Encoder(find_encoder(name)).frozen("cpu", "float32").encode(PATCHES), expected, atol=1e-3)


def test_a_gated_model_says_how_to_get_it(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("403")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(InputError, match="Ask for access at https://huggingface.co/MahmoodLab/UNI.*uni=/path"):
        find_encoder("uni")
    with pytest.raises(InputError, match="Did you mean 'phikon-v2'"):
        find_encoder("phikon2")
    with pytest.raises(InputError, match="config.json and model.safetensors .* phikon-v2=/path/to/folder.* resnet18"):
        find_encoder("phikon-v2")


def tiny_transformer(folder, seed, **options):
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(config).save_pretrained(folder, **options)
    return folder


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "10KB"}])
def test_an_encoder_given_by_its_config_is_known_by_its_weights(tmp_path, options):
    first, second = (tiny_transformer(tmp_path / str(seed), seed, **options) for seed in range(2))
    digests = [
        find_encoder(f"phikon-v2={path}").digest for path in (first, first / "config.json", second / "config.json")
    ]
    assert digests[0] == digests[1] != digests[2]
    assert Encoder(find_encoder(str(first / "config.json"))).encode(PATCHES).shape == (2, 8)


def test_weights_that_transformers_would_pass_over_are_refused(tmp_path):
    (tiny_transformer(tmp_path, 0) / "mine.safetensors").write_bytes(b"other weights")
    with pytest.raises(InputError, match="would load .*model.safetensors, and not"):
        find_encoder(f"phikon-v2={tmp_path / 'mine.safetensors'}")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("slide.pt", np.ones((3, 4), "f4"), r"pickled NumPy array, as TRIDENT's.*\.h5"),
        ("c.ckpt", {"hparams": argparse.Namespace(), "state_dict": {}}, "argparse.Namespace.*pytorchnative_tenpercent"),
    ],
)
def test_other_tools_pickles_are_not_called_damaged(tmp_path, name, content, message, zipped):
    torch.save(content, tmp_path / name, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=message) as raised:
        read_tensors(tmp_path / name)
    assert "is damaged" not in str(raised.value)


@pytest.mark.parametrize("fault", ["The NVIDIA driver on your system is too old", "no kernel image is available"])
def test_an_unusable_gpu_falls_back_to_the_cpu_with_the_reason(monkeypatch, caplog, fault):
    def fail(*args, **kwargs):
        raise RuntimeError(f"{fault}\nand more advice")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", fail)
    monkeypatch.setattr(logging.getLogger("pleo_stage"), "propagate", True)
    assert devices.pick_device("auto").type == devices.pick_device("auto").type == "cpu"
    assert caplog.text.count(f"Using the CPU, since cuda:0 cannot be used ({fault})") == 1
    with pytest.raises(InputError, match=f"'cuda' cannot be used .{fault}"):
        devices.pick_device("cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_encoder_runs_where_a_gpu_is_counted_and_cannot_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert Encoder(find_encoder("resnet18")).frozen("auto").encode(PATCHES).shape == (2, 512)


@pytest.mark.parametrize(
    ("limit", "has_it"), [("", True), ("AVX2", False), ("avx512_core", False), ("AVX512_CORE_BF16", True)]
)
def test_precision_follows_onednns_limit(monkeypatch, limit, has_it):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr("cv2.checkHardwareSupport", lambda feature: True)
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert devices.fast_dtype(torch.device("cpu")) == (torch.bfloat16 if has_it else torch.float32)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert devices.fast_dtype(torch.device("cpu")) == torch.float32


def test_a_converted_resnet_needs_no_pytorch():
    quickest_encoder(find_encoder("resnet18"), precision="float32")
    code = (
        "import sys; from pleo_stage.nets import cpu_resnets, encoder_lookup\n"
        "cpu_resnets.quickest_encoder(encoder_lookup.find_encoder('resnet18')); print('torch' in sys.modules)"
    )
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=limited, text=True).strip() == "False"


def test_a_pickle_is_never_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "w.pth").write_bytes(pickle.dumps(Touch(), protocol=2))
    with pytest.raises(InputError, match="more than plain tensors"):
        find_encoder(str(tmp_path / "w.pth"))
    assert not (tmp_path / "ran").exists()


def test_lora_adapts_query_and_value_and_is_saved_merged(tmp_path):
    model = PatchClassifier(find_encoder("dinov2-small"), "lora", 2, 224, FinetuneSettings()).eval()
    adapters = [p for name, p in model.named_parameters() if "lora_B" in name and p.requires_grad]
    before = model.encoder.encode(PATCHES)
    for adapter in adapters:
        torch.nn.init.normal_(adapter, std=0.02)
    adapted = model.encoder.encode(PATCHES)
    model.merge()
    save_encoder(model.encoder, tmp_path, "mine")
    assert len(adapters) == 2 * 12 and not np.allclose(before, adapted, atol=0.01)
    assert np.allclose(Encoder(find_encoder(str(tmp_path))).encode(PATCHES), adapted, atol=1e-3)
    with pytest.raises(InputError, match="no attention layers"):
        PatchClassifier(find_encoder("resnet18"), "lora", 2, 224, FinetuneSettings())
