"""Device-specific code, as far as a CPU can test it. The tests that need a GPU skip without one."""

import pytest
import torch
from helpers import assert_close, create_tiny_unet, randomize_weights, sample_intrinsics, sample_poses

from diffusion import Rollout
from mmdit import MMDiT, MMDiTConfig
from nanonvs import device as devices
from nanonvs.architectures import create_schedule, find_architecture
from nanonvs.device import accelerate_step, compile_function, move_to_device, prepare_for_inference, with_fallback
from nanonvs.metaview import MetaView
from nanonvs.models.depth import DEPTH_CONFIGS, DepthNet
from nanonvs.scenes.scene import to_tensor
from nanonvs.synthetic.rooms import Room
from vae import Autoencoder

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize(("kind", "channels_last"), [("cpu", True), ("cuda", True), ("mps", False), ("xla", False)])
def test_only_cpu_and_cuda_use_channels_last(kind, channels_last):
    class ConvOnCPU(torch.nn.Conv2d):
        def to(self, device, *args, **options):
            return super().to(CPU, *args, **options)

    assert move_to_device(ConvOnCPU(4, 4, 3), torch.device(kind)).weight.is_contiguous() != channels_last


def test_synchronize_supports_mps(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.mps, "synchronize", lambda: calls.append(1))
    devices.synchronize(torch.device("mps"))
    assert calls == [1]


@pytest.fixture
def backend(monkeypatch):
    """A function that replaces torch.compile's backend."""
    compile = torch.compile
    monkeypatch.setattr(devices, "_reported_failures", set())
    torch.compiler.reset()

    def replace_backend(replacement):
        monkeypatch.setattr(torch, "compile", lambda f, mode=None, **kwargs: compile(f, backend=replacement, **kwargs))

    yield replace_backend
    torch.compiler.reset()


def fail_without_triton(graph, inputs):
    raise RuntimeError("Cannot find a working triton installation.\nMore lines follow.")


def test_automatic_compilation_falls_back_with_one_warning_and_forced_compilation_raises(backend, monkeypatch, capsys):
    backend(fail_without_triton)
    monkeypatch.setattr(devices, "CUDAGraphFunction", lambda function: function)
    step = accelerate_step(lambda x: 2 * x, CUDA, compile=None, amortizes_compile=True)
    assert [float(step(torch.tensor(n))) for n in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert accelerate_step(lambda x: 4 * x, CUDA, compile=None, amortizes_compile=True)(torch.ones(())) == 4
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("compiling failed")
    with pytest.raises(Exception, match="triton"):
        accelerate_step(lambda x: 3 * x, CUDA, compile=True)(torch.ones(1))


def test_an_error_in_the_eager_function_propagates_with_no_fallback_warning(capsys):
    with pytest.raises(ZeroDivisionError):
        with_fallback(lambda: [][0], lambda: 1 / 0, "compiling")()
    assert not capsys.readouterr().err


def test_compile_function_exceeds_the_default_recompile_limit(backend):
    graphs = []
    backend(lambda graph, _: graphs.append(graph) or graph)
    step = compile_function(lambda x: x.sum(), fullgraph=True)
    assert [int(step(torch.ones(n))) for n in range(1, 17)] == list(range(1, 17))
    assert len(graphs) == 16


@pytest.mark.slow
def test_a_deep_metaview_compiles_one_block_for_all(backend):
    graphs = []
    config = MMDiTConfig((32, 32), width=128, heads=1, blocks=17, text_width=8, geometry_width=96, steps=1)
    backend(lambda graph, _: graphs.append(graph) or graph)
    networks = {
        "mmdit": randomize_weights(MMDiT(config)),
        "vae": Autoencoder(find_architecture("vae").presets["tiny"]),
        "depth": DepthNet(DEPTH_CONFIGS["tiny"]),
    }
    scene = Room(0, 2).to_scene(32)

    def generate_view(compile):
        model = MetaView(networks, guidance=1, device="cpu", precision="fp32", compile=compile)
        model.observe(next(iter(scene.photos([0], None))), scene.camera(0))
        return to_tensor(model.generate(scene.camera(1))).float()

    assert_close(generate_view(False), generate_view(True), 1)
    assert len(graphs) == 1 and len(graphs[0].graph.nodes) < 1000


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("guidance", [1, 2])
def test_cuda_graphs_match_the_eager_rollout(kind, guidance, capsys):
    unet = prepare_for_inference(create_tiny_unet(kind), CUDA, torch.float32)
    c2w, K = sample_poses(8), sample_intrinsics(8)
    x = torch.randn(2, unet.config.channels, 8, 8).to(CUDA)

    def generate_views(compile):
        options = {"steps": 2, "guidance": guidance, "wrap": lambda f: accelerate_step(f, CUDA, compile)}
        rollout = Rollout(unet, create_schedule(unet.config), (8, 8), **options)
        views = []
        for i in range(2):
            rollout.observe(x[i], c2w[i], K[i])
        for i, window in enumerate((2, 2, 3, 3, 2, 3), 2):
            rollout.configure(2, window)
            views.append(rollout.generate(c2w[i], K[i]))
        return torch.stack(views)

    assert_close(generate_views(None), generate_views(False), 1e-2)
    assert "failed" not in capsys.readouterr().err
