"""Training at scale: activation checkpointing, loader workers, several processes, sharded checkpoints."""

import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import subprocess
import warnings

import layouts_on_disk as disk
import pytest
import torch
from helpers import (
    TINY_FLAGS,
    assert_same_run,
    get_refusal_message,
    read_log,
    read_losses,
    run_command,
    start_training,
    train_tiny,
)

import train
from mmdit import MMDiT, MMDiTConfig
from nanonvs import checkpoint, shards
from nanonvs.errors import Refusal
from nanonvs.models.depth import DepthConfig, DepthNet
from nanonvs.synthetic.dataset import RoomDataset
from nanonvs.training.batches import ExampleDataset, collate_examples, load_examples
from scripts import export
from vae import Autoencoder, VAEConfig

TASKS = {
    "paper": [],
    "sweep": ["--arch", "sweep"],
    "projection": ["--arch", "projection"],
    **{model: ["--model", model] for model in ("vae", "depth", "backbone", "metaview")},
}


@pytest.mark.parametrize("task", ["paper", "backbone"])
def test_recompute_saves_fewer_activations_and_gives_the_same_run(tmp_path, task):
    saved_sizes = {}
    for flag in ("--recompute", "--no-recompute"):
        sizes = saved_sizes[flag] = {}

        def record_size(t, sizes=sizes):
            sizes[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
            return t

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda t: t):
            train_tiny(tmp_path / flag, *TASKS[task], flag, "--steps", 1)
        train_tiny(tmp_path / flag, *TASKS[task], flag, "--steps", 2)
    assert_same_run(*(tmp_path / flag for flag in saved_sizes))
    assert sum(saved_sizes["--recompute"].values()) < 0.6 * sum(saved_sizes["--no-recompute"].values())


def draw_many_tensors(scene, generator):
    return {"frames": torch.tensor([0]), **{str(i): torch.rand(2, generator=generator) for i in range(100)}}


def test_a_large_batch_takes_no_file_descriptors():
    if not os.path.isdir("/dev/fd"):
        pytest.skip("needs /dev/fd")
    examples = ExampleDataset(RoomDataset(range(1), 16), draw_many_tensors, (16, 16), 0)
    initial_count = len(os.listdir("/dev/fd"))
    loader = load_examples(examples, [range(4)], 1)
    batch = next(loader)
    assert len(os.listdir("/dev/fd")) < initial_count + 50
    expected = collate_examples([examples[n] for n in range(4)], None)
    torch.testing.assert_close(collate_examples(batch, None), expected, atol=0, rtol=0)
    loader.close()


def wait_for_process(process, timeout=300):
    """Return the process's stderr. After `timeout` seconds, kill its process group and fail."""
    try:
        return process.communicate(timeout=timeout)[1].decode()
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise


@pytest.mark.slow
def test_an_error_in_a_step_ends_a_run_that_has_workers(tmp_path):
    (tmp_path / "broken.py").write_text(
        "import sys, torch\n"
        "if __name__ == '__main__':\n"
        "    torch.Tensor.backward = lambda self: 1 / 0\n"
        "    sys.path.insert(0, sys.argv[1].removesuffix('train.py'))\n"
        "    import train\n"
        "    train.main(sys.argv[2:])\n"
    )
    options = {"launcher": [tmp_path / "broken.py"], "stderr": subprocess.PIPE, "start_new_session": True}
    process = start_training(tmp_path / "run", "--workers", 1, "--validate", 0, **options)
    assert "ZeroDivisionError" in wait_for_process(process, 120) and process.returncode == 1


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def train_with_torchrun(out, *args):
    """The exit status and stderr of two ranks."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    options = {"launcher": torchrun, "stderr": subprocess.PIPE, "start_new_session": True}
    process = start_training(out, "--workers", 0, *args, **options)
    stderr = wait_for_process(process)
    return process.returncode, stderr


def run_rank(rank, port, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    warnings.filterwarnings("error", category=FutureWarning, module="nanonvs")  # such as a deprecated option of DDP
    run_command(train, *args)


def train_on_two_ranks(out, *args):
    """As under torchrun, but the ranks fork from a server that has done their imports, which take most of a run."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "torch.distributed.fsdp", "torch.distributed.checkpoint", "torch._dynamo"]
    )
    arguments = find_free_port(), [*TINY_FLAGS, "--workers", 0, "--out", out, *args]
    ranks = [context.Process(target=run_rank, args=(rank, *arguments)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(timeout=300)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def read_scores(out):
    keys = "loss", "val_loss", "val_psnr"
    return {(record["step"], key): record[key] for record in read_log(out) for key in keys if key in record}


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_two_ranks_match_one_device_and_any_run_resumes_on_any_other(tmp_path, task):
    """One run passes from DDP to FSDP, and on to one device."""
    args = [*TASKS[task], "--batch", 4, "--micro-batch", 1, "--validate", 1, "--save-every", 2]
    train_tiny(tmp_path / "one", *args, "--steps", 6)
    for steps, mode in ((2, []), (4, ["--fsdp", "--recompute"])):
        train_on_two_ranks(tmp_path / "two", *args, *mode, "--steps", steps)
    train_tiny(tmp_path / "two", *args, "--steps", 6)
    assert not any((tmp_path / "two").glob("shards-*"))
    assert read_scores(tmp_path / "two") == pytest.approx(read_scores(tmp_path / "one"), rel=1e-3)


@pytest.mark.slow
def test_the_papers_mmdit_trains_and_validates_sharded_over_a_bfloat16_backbone(tmp_path):
    sizes = {"width": 64, "heads": 2, "blocks": 2, "text_width": 8, "rope_axes": (8, 12, 12), "split": (12, 8, 8, 4)}
    mmdit = MMDiT(MMDiTConfig(**sizes, adapter=False, steps=2, guidance=1.0)).bfloat16()
    networks = {"mmdit": mmdit, "vae": Autoencoder(VAEConfig(16, (16, 16), 1, 4, 0)), "depth": DepthNet(DepthConfig())}
    entries = {name: checkpoint.serialize_network(network) for name, network in networks.items()}
    checkpoint.save_checkpoint(tmp_path / "start.pt", "backbone", entries)
    args = ["--model", "metaview", "--init", tmp_path / "start.pt", "--precision", "bf16", "--recompute"]
    args += ["--batch", 2, "--micro-batch", 1, "--frames", 1, "--validate", 1, "--steps", 3, "--save-every", 2]
    train_tiny(tmp_path / "one", *args)
    train_on_two_ranks(tmp_path / "two", *args, "--fsdp")
    assert read_scores(tmp_path / "two") == pytest.approx(read_scores(tmp_path / "one"), rel=1e-2)
    assert checkpoint.load_networks(tmp_path / "two/checkpoint.pt")["mmdit"].img_in.weight.equal(mmdit.img_in.weight)


@pytest.fixture(scope="module")
def sharded_run(tmp_path_factory):
    """A run on real clips under FSDP, resumed once, and its flags."""
    root = tmp_path_factory.mktemp("sharded")
    for seed in range(3):
        disk.write_re10k(root / "data", seed)
    args = ["--dataset", "re10k", "--data-root", root / "data", "--validate", 0, "--batch", 2, "--frames", 2]
    status, stderr = train_with_torchrun(root / "run", *args, "--fsdp", "--steps", 1)
    assert status == 0, stderr
    train_on_two_ranks(root / "run", *args, "--fsdp", "--steps", 2)
    return root / "run", args


@pytest.mark.slow
def test_each_rank_saves_its_half_and_the_checkpoint_reads_as_any_other(tmp_path, sharded_run):
    out, args = sharded_run
    assert train_tiny(tmp_path, *args, "--steps", 2) == pytest.approx(read_losses(out), rel=1e-4)
    shard_sizes = [path.stat().st_size for path in out.glob("shards-*/*.distcp")]
    assert len(shard_sizes) == 2 and min(shard_sizes) > 0.9 * max(shard_sizes)
    saved = checkpoint.read_checkpoint(out / "checkpoint.pt", gather=False)
    assert all(t.is_meta for t in saved["networks"]["unet"]["weights"].values()) and not saved["resume"]
    run_command(export, out / "checkpoint.pt", tmp_path / "small.pt")

    def load_weights(path):
        return torch.cat([p.flatten() for p in checkpoint.load_networks(path)["unet"].parameters()])

    expected = load_weights(tmp_path / "checkpoint.pt")
    for path in (out / "checkpoint.pt", tmp_path / "small.pt"):
        assert (load_weights(path) - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.slow
def test_damaged_or_absent_shards_are_refused_by_name(tmp_path, sharded_run):
    out = shutil.copytree(sharded_run[0], tmp_path / "run")
    shard = max(out.glob("shards-*/*.distcp"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    assert f"{shard}: the file is damaged" in get_refusal_message(train, *TINY_FLAGS, *sharded_run[1], "--out", out)
    shard.unlink()
    with pytest.raises(Refusal, match="needs this directory beside it"):
        checkpoint.load_networks(out / "checkpoint.pt")


def test_the_index_of_shards_cannot_run_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / ".metadata").write_bytes(pickle.dumps(FileCreator()))
    with pytest.raises(Refusal, match="not the shards"):
        shards.load_shards(tmp_path, {})
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_refusal_on_rank_zero_stops_all_ranks_and_is_printed_once(tmp_path):
    status, stderr = train_with_torchrun(tmp_path / "run", "--dataset", "re10k", "--data-root", tmp_path / "absent")
    assert status and stderr.count("error: no re10k data") == 1 and "Connection closed" not in stderr
