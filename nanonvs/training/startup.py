"""From train.py's flags to a run's networks, recipe and task: those of its checkpoint, or new ones."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmdit import MMDiT
from model import UNet
from nanonvs import checkpoint
from nanonvs.architectures import (
    NETWORK_NAMES,
    Architecture,
    Networks,
    create_network,
    find_architecture,
    get_architecture,
    get_attention_class,
)
from nanonvs.canvas import check_size
from nanonvs.errors import Refusal
from nanonvs.models.sweep.network import Patches, PatchesConfig
from nanonvs.pretrained import released, stable_diffusion
from nanonvs.training.causnvs_task import CausNVSTask
from nanonvs.training.metaview_tasks import DepthTask, MetaViewTask
from nanonvs.training.recipes import FINE_TUNING, RECIPES, Recipe
from nanonvs.training.settings import collect_run_settings, restore_settings
from nanonvs.training.target_view_tasks import ProjectionMetaViewTask, TargetViewTask
from nanonvs.training.tasks import Task, VAETask
from vae import Autoencoder

PAPER_VAE = "stabilityai/sd-vae-ft-mse"
TASKS: dict[str, Any] = {  # by `Architecture.task`
    "causnvs": CausNVSTask,
    "metaview": MetaViewTask,
    "sweep": TargetViewTask,
    "projection": TargetViewTask,
    "metaview-projection": ProjectionMetaViewTask,
    "vae": VAETask,
    "depth": DepthTask,
}


class RunPlan(NamedTuple):
    networks: Networks  # with their initial weights
    architecture: Architecture  # of the network that trains
    recipe: Recipe
    settings: dict[str, Any]
    origin: str  # where the weights come from, for the run's first line


def plan_resumed_run(args: Namespace, saved: dict[str, Any]) -> RunPlan:
    networks: Any = {name: checkpoint.build_network(entry) for name, entry in saved["networks"].items()}
    architecture = get_architecture(networks[NETWORK_NAMES[saved["model"]]])
    if args.arch not in (None, architecture.name):
        raise Refusal(f"{args.out} was trained with --arch {architecture.name}, not {args.arch}. Choose another --out")
    args.arch = architecture.name
    presets = RECIPES[architecture.task]
    recipe, settings = restore_settings(args, presets.get(args.preset, presets["small"]), saved)
    origin = f"resuming {args.out / 'checkpoint.pt'} at step {saved['run']['step']}"
    return RunPlan(networks, architecture, recipe, settings, origin)


def plan_new_run(args: Namespace, dtype: torch.dtype) -> RunPlan:
    networks: Any = _load_initial_networks(args, dtype)
    trained_name = NETWORK_NAMES[args.model]
    initial = networks.get(trained_name)
    if args.preset == "paper":
        _check_paper_networks(args, networks)
    architecture = (
        get_architecture(initial) if initial else find_architecture(args.model, args.arch or "paper", args.preset)
    )
    if args.arch not in (None, architecture.name):
        raise Refusal(f"--arch {args.arch}: the weights of --init {args.init} have --arch {architecture.name}")
    args.arch = architecture.name
    _add_frozen_networks(args, networks)
    networks[trained_name] = initial or _create_untrained_network(args, architecture, networks)
    if args.model == "causnvs":
        _check_causnvs_networks(args, networks)
        args.encoding = networks["unet"].config.encoding

    recipe = RECIPES[architecture.task][args.preset]
    origin = "starting from random weights" + "; the frozen networks are pretrained" * (
        len(networks) > 1 and args.arch != "sweep"
    )
    if initial:
        recipe = _adapt_to_trained_weights(args, recipe, initial.config)
        origin = f"starting from {args.init}"
    if args.init == "shipped":
        origin = f"starting from the bundled {architecture.bundled_file} (--init scratch starts from random weights)"
    recipe = replace(recipe, **args.overrides)
    return RunPlan(networks, architecture, recipe, collect_run_settings(args, recipe), origin)


def create_task(plan: RunPlan, args: Namespace, device: torch.device) -> Task:
    check_size(plan.recipe.image_size)
    if args.model == "causnvs" and plan.recipe.frames < 2:
        raise Refusal(f"--frames must be at least 2, not {plan.recipe.frames}")
    return TASKS[plan.architecture.task](plan.recipe, plan.networks, args, device)


def _adapt_to_trained_weights(args: Namespace, recipe: Recipe, config: Any) -> Recipe:
    """A trained backbone stays frozen. Other trained weights are fine-tuned, at their image size."""
    recipe = replace(recipe, train_backbone=False)
    if args.preset == "paper" or (args.model == "metaview" and not config.adapter):
        return recipe  # the paper's recipe is a fine-tuning already, and a new adapter is untrained
    if args.preset == "small" and "size" not in args.overrides and hasattr(config, "image_size"):
        width, height = config.image_size
        recipe = replace(recipe, size=width, height=height * (height != width))
    return replace(recipe, **FINE_TUNING)


def _is_nanonvs_checkpoint(source: str) -> bool:
    return Path(source).is_file() and Path(source).suffix not in (".safetensors", ".ckpt", ".bin")


def _load_autoencoder(source: str) -> Autoencoder:
    if not _is_nanonvs_checkpoint(source):
        return stable_diffusion.load_vae(source)
    vae = checkpoint.load_networks(source, "vae", others=False)["vae"]
    if isinstance(vae, Patches):
        raise Refusal(f"{source}: these weights read pixels, and have no autoencoder. Those with CaPE have one")
    return vae


def _load_initial_networks(args: Namespace, dtype: torch.dtype) -> Networks:
    """The networks that --init and --vae name."""
    source = args.init
    if source == "shipped":
        source = str(find_architecture(args.model, args.arch or "paper").bundled_path)
    if source == "scratch":
        return {"vae": _load_autoencoder(args.vae)} if args.vae else {}
    if Path(source, "checkpoint.pt").is_file():
        raise Refusal(f"--init {source}: a run's directory. Give its checkpoint.pt")
    if args.model == "vae":
        return {"vae": _load_autoencoder(source)}
    if _is_nanonvs_checkpoint(source):
        if args.vae:
            raise Refusal("--vae: the weights of --init were trained on their own autoencoder's latents")
        return checkpoint.load_networks(source, "unet" if args.model == "causnvs" else "depth")
    if args.model == "causnvs":
        unet = stable_diffusion.load_unet(source, get_attention_class(args.encoding or "cape"))
        return {"unet": unet, "vae": _load_autoencoder(args.vae or source)}
    if args.model == "depth":
        return {"vae": _load_autoencoder(source)}
    is_frozen = args.model == "metaview" and not args.overrides.get("train_backbone")
    networks: Any = released.load_backbone(source, torch.device("cpu"), dtype if is_frozen else torch.float32)
    return networks


def _add_frozen_networks(args: Namespace, networks: Any) -> None:
    """Add the pretrained networks that the trained one needs and that no flag named."""
    if args.geometry:
        networks |= released.load_prior(args.geometry)
    if "text" in networks and "depth" not in networks:
        networks |= released.load_prior(released.DEPTH_SOURCE if "features" in networks else released.GEOMETRY_SOURCE)
    needs_depth = args.model in ("metaview", "backbone") and "depth" not in networks
    if needs_depth and args.preset == "small":
        if args.vae:
            raise Refusal("--vae: train --model depth with it first, and pass that checkpoint as --init")
        networks |= checkpoint.load_networks(find_architecture("depth").bundled_path, "vae", "depth", others=False)
    if args.arch == "sweep" and "unet" not in networks:
        if args.vae:
            raise Refusal("--vae: --arch sweep reads the input images' own pixels, and has no autoencoder")
        networks["vae"] = Patches(PatchesConfig())
    if "vae" not in networks and args.model != "vae":
        bundled_path = str(find_architecture("vae").bundled_path)
        networks["vae"] = _load_autoencoder(PAPER_VAE if args.preset == "paper" else bundled_path)
    if needs_depth and args.preset == "tiny":  # it stays untrained
        config = find_architecture("depth").presets["tiny"]
        networks["depth"] = create_network(replace(config, channels=networks["vae"].channels))


def _create_untrained_network(args: Namespace, architecture: Architecture, networks: Networks) -> Any:
    config = architecture.presets[args.preset]
    if args.model != "vae":
        config = replace(config, channels=networks["vae"].channels)
    if architecture.network_name == "mmdit":  # the task adds the adapter
        config = replace(config, adapter=False)
    if args.encoding and args.arch == "paper" and args.encoding != config.encoding:
        config = replace(config, attention=get_attention_class(args.encoding))
    return create_network(config)


def _check_paper_networks(args: Namespace, networks: Networks) -> None:
    """--preset paper trains the papers' networks at their full size."""
    if args.model in ("metaview", "backbone"):
        is_full_size = type(networks.get("mmdit")) is MMDiT
    else:
        is_full_size = "unet" not in networks or type(networks["unet"]) is UNet
        is_full_size &= "vae" not in networks or getattr(networks["vae"].config, "groups", 0) > 0
    if not is_full_size:
        flags = f"--init {args.init}" + (f" --vae {args.vae}" if args.vae else "")
        raise Refusal(f"--preset paper: {flags} gives small networks. Start from published weights, or drop the preset")


def _check_causnvs_networks(args: Namespace, networks: Networks) -> None:
    config, channels = networks["unet"].config, networks["vae"].channels
    if args.encoding not in (None, config.encoding):
        raise Refusal(f"--encoding {args.encoding}: the network uses {config.encoding}")
    if not args.causal and args.arch != "paper":
        raise Refusal(f"--no-causal goes with --arch paper, not {args.arch}")
    if config.channels != channels:
        raise Refusal(f"--vae: it has {channels} latent channels, and the UNet expects {config.channels}")
