"""DeepSpeed ZeRO, and its configuration as `fit`'s arguments complete it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from deepspeed import utils as shards
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ...distributed.launcher import accumulation_of
from ...distributed.process_group import ProcessGroup
from ...modeling.features import to_device
from ...utils.compat import GROWTH_TRACKER, forget_deepspeeds_ended_group, link_zero_state, zero3_flat_tensor
from ...utils.patching import evaluating
from ..fit.arguments import FitArguments
from ..fit.optim import make_optimizer
from ..step.precision import Precision
from ..step.step_losses import StepLosses
from ..step.weights import Weights
from .base import OptimizerState, Outcome, step_on_its_device
from .sharded import ShardedBackend


class DeepSpeedBackend(ShardedBackend):
    """Trains with DeepSpeed ZeRO, stages 1 to 3.

    ZeRO updates flat tensors, so it cannot skip a parameter without a gradient, and would decay it. Parameters are
    therefore grouped by the objectives that reach them, and a step skips the groups of other objectives.
    """

    def __init__(
        self, weights: Weights, group: ProcessGroup, accelerator: Accelerator, precision: Precision, args: FitArguments
    ) -> None:
        super().__init__(weights, group)
        config = completed(accelerator.state.deepspeed_plugin.deepspeed_config, args, accumulation_of(accelerator))
        self._stage = config["zero_optimization"]["stage"]
        half = next((name for name in ("fp16", "bf16") if config.get(name, {}).get("enabled")), None)
        if half is not None:
            precision.use_cast_weights(half)
        self._objectives = _objectives_by_parameter(weights, precision)
        root = self.make_working_copy(all_in_fp32=half is None)  # ZeRO gathers all weights in one type
        group.sync()
        forget_deepspeeds_ended_group()
        if self._stage == 3 and weights.model.device.type != weights.device.type:
            _shard_one_by_one(root, config, half, weights.device)
        self._parameters = self.working_parameters()
        self.optimizer = make_optimizer(self._parameters, args, group.is_main, kinds=self._objectives)
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._group_of: dict[str, int] = {}
        for index, param_group in enumerate(self.optimizer.param_groups):
            param_group["objectives"] = self._objectives[names[id(param_group["params"][0])]]
            self._group_of |= {names[id(parameter)]: index for parameter in param_group["params"]}
        self._due: int | None = None
        self._resting: list[tuple[Tensor, Tensor]] = []
        self.optimizer.register_step_pre_hook(self._rest_idle_groups)
        self.optimizer.register_step_post_hook(self._wake_idle_groups)
        group.sync()
        self._engine, self._zero, _, _ = deepspeed.initialize(model=root, optimizer=self.optimizer, config=config)
        # Stage 1 with bf16 and fp32 accumulation gets an optimizer that has no loss scaler.
        scaler: Any = getattr(self._zero, "loss_scaler", None)
        self._scaler: Any = scaler if scaler is not None and scaler.dynamic else None
        if scaler is not None:
            scaler.raise_error_at_min_scale = False  # such a step is skipped like any other
        if half is not None:  # DeepSpeed has made its fp32 weights from the rounded ones
            with torch.no_grad():
                for name, parameter in weights.trainable.items():
                    self.set_weight(name, parameter.detach().to(weights.device))
        self.empty_the_users_model()

    def _rest_idle_groups(self, optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            for flat in group["params"] if self._due not in group["objectives"] else ():
                self._resting.append((flat, flat.grad))
                flat.grad = None

    def _wake_idle_groups(self, *_: Any) -> None:
        """Give the skipped groups their gradients back: with offloading, DeepSpeed keeps using those buffers."""
        while self._resting:
            flat, gradient = self._resting.pop()
            flat.grad = gradient

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return self._engine(compute_loss)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        # Handed the very tensor that it returned, an engine without a loss scaler divides by the accumulation steps.
        self._engine.backward(loss.clone(), scale_wrt_gas=False)

    def step(self, objective: int, used: Sequence[bool], losses: StepLosses) -> Outcome:
        losses.fetch()
        finite_loss = losses.is_finite
        self._due = objective if finite_loss else None
        before = self.loss_scale_state()
        self.loss_scale = before.get("scale", 1.0)
        self._engine.step()
        self.gradient_norm = None if (norm := self._engine.get_global_grad_norm()) is None else float(norm)
        if finite_loss and not self._zero.overflow:
            return Outcome.APPLIED
        if self.scale_before_failing is None:
            self.scale_before_failing = before
        if not finite_loss:
            self.load_loss_scale_state(before)
        return Outcome.OVERFLOW if finite_loss and before else Outcome.NOT_FINITE

    def weight(self, name: str) -> Tensor:
        return shards.safe_get_full_fp32_param(self._parameters[name])

    def set_weight(self, name: str, value: Tensor) -> None:
        parameter = self._parameters[name]
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0, enabled=self._stage == 3):
            parameter.data.copy_(value)
        if self._stage == 3:
            shards.safe_set_local_fp32_param(parameter, self._own_part(parameter, value))
        else:
            shards.safe_set_full_fp32_param(parameter, value)

    def optimizer_state(self, name: str) -> OptimizerState:
        parameter, state = self._parameters[name], self.optimizer.state.get(self._flat(name), {})
        self._link_optimizer_state(name)
        return {
            key: shards.safe_get_full_optimizer_state(parameter, key) if _is_elementwise(key, value) else value
            for key, value in sorted(state.items())
        }

    def set_optimizer_state(self, name: str, saved: OptimizerState) -> None:
        parameter, flat = self._parameters[name], self._flat(name)
        state = self.optimizer.state[flat]
        for key, value in saved.items():
            if not _is_elementwise(key, value):
                state[key] = step_on_its_device(self.optimizer, value, flat.device)
                continue
            if key not in state:
                state[key] = torch.zeros_like(flat)
            self._link_optimizer_state(name)
            if self._stage == 3:
                shards.safe_set_local_optimizer_state(parameter, self._own_part(parameter, value), key)
            else:
                shards.safe_set_full_optimizer_state(parameter, value, key)

    def _own_part(self, parameter: nn.Parameter, value: Tensor) -> Tensor:
        """Return this rank's stage 3 shard. The `safe_set_full_*` functions fail where the last shard is padded."""
        size = shards.safe_get_local_fp32_param(parameter).numel()
        part = value.flatten()[self.group.rank * size :][:size]
        return F.pad(part, (0, size - len(part)))

    def _flat(self, name: str) -> Tensor:
        """Return the fp32 tensor under which the optimizer keeps a parameter's state, the step count included."""
        if self._stage < 3:
            return self.optimizer.param_groups[self._group_of[name]]["params"][0]
        return zero3_flat_tensor(self._zero, self._parameters[name])

    def _link_optimizer_state(self, name: str) -> None:
        """Link a parameter to its optimizer state. Stages 1 and 2 do so once, and miss later or replaced state."""
        if self._stage < 3:
            flat = self._flat(name)
            link_zero_state(self._parameters[name], flat, self.optimizer.state.get(flat, {}))

    def loss_scale_state(self) -> dict[str, Any]:
        if (scaler := self._scaler) is None:
            return {}
        since_overflow = scaler.cur_iter - scaler.last_overflow_iter - 1
        return {"scale": float(scaler.cur_scale), GROWTH_TRACKER: since_overflow, "hysteresis": scaler.cur_hysteresis}

    def load_loss_scale_state(self, state: dict[str, Any]) -> None:
        if (scaler := self._scaler) is not None and state:
            scaler.cur_scale, scaler.cur_hysteresis = state["scale"], state.get("hysteresis", scaler.cur_hysteresis)
            scaler.last_overflow_iter = scaler.cur_iter - state[GROWTH_TRACKER] - 1

    def close(self) -> None:
        super().close()
        self._engine.destroy()


def _shard_one_by_one(root: nn.Module, config: dict[str, Any], half: str | None, device: torch.device) -> None:
    """Shard a model that is on the CPU, which `deepspeed.initialize` would first move to the device whole."""
    if half is not None:
        root.to(torch.float16 if half == "fp16" else torch.bfloat16)
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    deepspeed.zero.Init(module=root, config_dict_or_path=config)


def _is_elementwise(key: str, value: Any) -> bool:
    return key != "step" and isinstance(value, Tensor) and value.ndim > 0


def _objectives_by_parameter(weights: Weights, precision: Precision) -> dict[str, tuple[int, ...]]:
    models = [module for module in weights.root.modules() if isinstance(module, SentenceTransformer)]
    idle = {id(parameter) for model in models for parameter in _idle(model, precision)}
    held = [set(map(id, loss.parameters())) or set(map(id, weights.model.parameters())) for loss in weights.losses]
    return {
        name: tuple(index for index, ids in enumerate(held) if id(parameter) in ids and id(parameter) not in idle)
        for name, parameter in weights.trainable.items()
    }


def _idle(model: SentenceTransformer, precision: Precision) -> list[nn.Parameter]:
    """Return the parameters of a transformer's pooler that the embedding does not depend on."""
    pooler = [p for name, p in model.named_parameters() if ".pooler." in name and p.requires_grad]
    if not pooler or not model.supports("text"):
        return []
    with evaluating(model), precision.evaluating(model), torch.enable_grad():
        vector = model(to_device(dict(model.preprocess(["probe"])), model.device))["sentence_embedding"]
        gradients = torch.autograd.grad(vector.sum(), pooler, allow_unused=True)
    return [parameter for parameter, gradient in zip(pooler, gradients) if gradient is None]


def completed(given: dict[str, Any], args: FitArguments, accumulation: int) -> dict[str, Any]:
    config = _without_auto(copy.deepcopy(given))
    zero = config["zero_optimization"]
    if zero.get("stage") not in (1, 2, 3):
        raise ValueError(
            f"fit supports ZeRO stages 1, 2 and 3, not {zero.get('stage')}. For 0, launch without DeepSpeed."
        )
    for section, arguments in (("optimizer", "optimizer_class and optimizer_params"), ("scheduler", "scheduler")):
        if section in config:
            raise ValueError(f"Remove {section!r} from the DeepSpeed config: fit sets it, from {arguments}.")
    if config.get("gradient_clipping", args.max_grad_norm) != args.max_grad_norm:
        raise ValueError(
            f"DeepSpeed's gradient_clipping is {config['gradient_clipping']}, and fit's max_grad_norm is "
            f"{args.max_grad_norm}. Make them equal, or set gradient_clipping to 'auto'."
        )
    offloads = [zero.get(name) or {} for name in ("offload_optimizer", "offload_param")]
    if any(offload.get("device") == "nvme" or offload.get("ratio", 1) != 1 for offload in offloads):
        raise ValueError("fit supports neither NVMe nor partial offload. Offload to 'cpu'.")
    if config.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
        raise ValueError("fit does not support tensor parallelism. Remove it from the DeepSpeed config.")
    config.pop("train_batch_size", None)
    if config.get("bf16", {}).get("enabled"):
        config["bf16"]["check_grad_overflow"] = True
    return config | {
        # The loaders decide the batches, and fit says when an update is due. Above 1, DeepSpeed keeps gradients.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": max(2, accumulation),
        "gradient_clipping": float(args.max_grad_norm),
        # The user's optimizer is kept, with its options, also when its state is offloaded.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that are "auto", so that they get DeepSpeed's defaults."""
    kept = {key: value for key, value in section.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
