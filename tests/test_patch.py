"""The patch installs and uninstalls cleanly, and the private names that it relies on still exist."""

import inspect
import re
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import sentence_transformers as upstream
from sentence_transformers import SentenceTransformer, accelerated
from sentence_transformers.accelerated.patch import PATCHES
from sentence_transformers.accelerated.utils import compat
from sentence_transformers.sentence_transformer import losses

from .support.stock import AFTER_6_0

METHODS = ["fit", "encode", "encode_multi_process", "start_multi_process_pool", "smart_batching_collate"]


@pytest.fixture
def stock():
    accelerated.uninstall()
    try:
        yield {name: getattr(SentenceTransformer, name) for name in METHODS}
    finally:
        accelerated.install()


def test_install_is_idempotent_and_uninstall_restores_stock(stock):
    before = [dict(vars(owner)) for owner in (SentenceTransformer, losses)]
    accelerated.install()
    accelerated.install()
    assert all(getattr(SentenceTransformer, name) is not method for name, method in stock.items())
    accelerated.uninstall()
    assert [dict(vars(owner)) for owner in (SentenceTransformer, losses)] == before


@pytest.mark.parametrize("name", METHODS)
def test_stocks_arguments_keep_their_name_position_and_default(stock, name):
    accelerated.install()
    theirs = list(inspect.signature(stock[name]).parameters.values())
    ours = list(inspect.signature(getattr(SentenceTransformer, name)).parameters.values())
    assert [each.name for each in ours[: len(theirs)]] == [each.name for each in theirs]
    assert all(old.default in (old.empty, new.default) for old, new in zip(theirs, ours))
    assert all(each.kind is each.KEYWORD_ONLY or each.name == "runtime" for each in ours[len(theirs) :])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_losses_are_under_both_import_paths():
    assert import_module("sentence_transformers.losses").HardNegativesLoss is losses.HardNegativesLoss


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("CrossEncoder", {"fit", "predict", "rank", "stop_multi_process_pool"}),
        ("SparseEncoder", {"encode"}),
        ("MultiVectorEncoder", {"encode"}),
    ],
)
def test_other_encoders_keep_stocks_other_methods(kind, names):
    ours = [value for _, _, value in PATCHES]
    patched = {name for _, name, _ in PATCHES if inspect.getattr_static(getattr(upstream, kind), name, None) in ours}
    assert patched == {"save", "start_multi_process_pool", *names}


@pytest.mark.parametrize(
    "seam",
    [
        "sentence_transformers:SentenceTransformer._resolve_prompt",
        "sentence_transformers:SentenceTransformer._input_length",
        pytest.param("sentence_transformers:SentenceTransformer._inference", marks=AFTER_6_0),
        pytest.param("sentence_transformers:SentenceTransformer._resolve_inference_device", marks=AFTER_6_0),
        "sentence_transformers:SentenceTransformer._multi_process",
        "sentence_transformers:SentenceTransformer._multi_process_worker",
        pytest.param("sentence_transformers:SentenceTransformer._distributed_inference", marks=AFTER_6_0),
        "sentence_transformers.sentence_transformer.modules:Router._resolve_route",
        "transformers.modeling_utils:_CAN_RECORD_REGISTRY",
        "transformers.utils.output_capturing:CompileableContextVar",
        "sentence_transformers:SentenceTransformer._get_scheduler",
        "sentence_transformers:SentenceTransformerTrainer._build_dataloader",
        "sentence_transformers:SentenceTransformerTrainer._prepare_inputs",
        "sentence_transformers:SentenceTransformerTrainer._get_output_dir",
        "sentence_transformers:SentenceTransformerTrainer._save_checkpoint",
        "sentence_transformers:SentenceTransformerTrainer._save_optimizer_and_scheduler",
        "sentence_transformers:SentenceTransformerTrainer._save_scaler",
        "sentence_transformers:SentenceTransformerTrainer._save_rng_state",
        "sentence_transformers:SentenceTransformerTrainer._load_rng_state",
        "sentence_transformers:SentenceTransformerTrainer._load_from_checkpoint",
        "transformers.trainer:skip_first_batches",
        "sentence_transformers.base.losses.merged_forward:embed_columns",
        "sentence_transformers.sentence_transformer.modules:Transformer._can_flatten_inputs",
        "sentence_transformers.base.losses.gradcache:_create_minibatch",
        "sentence_transformers.base.losses.gradcache:_get_batch_size",
        "sentence_transformers.sentence_transformer.losses.matryoshka:ForwardDecorator",
        "sentence_transformers.sentence_transformer.modules:Transformer._load_model",
        "torch.nn:Module._compiled_call_impl",
        "torch:Tensor._backward_hooks",
        "torch:Tensor._post_accumulate_grad_hooks",
        "accelerate.state:AcceleratorState._shared_state",
        "accelerate.state:GradientState._shared_state",
        "accelerate.state:PartialState._shared_state",
        "torch.distributed.distributed_c10d:_get_default_store",
        "torch.distributed.distributed_c10d:_rank_not_in_group",
        "torch:_C.DisableTorchFunctionSubclass",
        "torch.nn.modules.module:_global_forward_hooks",
        "torch.nn.modules.module:_global_forward_pre_hooks",
        "torch.nn.modules.module:_global_backward_hooks",
        "torch.nn.modules.module:_global_backward_pre_hooks",
        "torch:ops.mkldnn._linear_pointwise.binary",
        "torch:ops.mkldnn._reorder_linear_weight",
        "torch:ops.mkldnn._is_mkldnn_bf16_supported",
        "torch:cpu._init_amx",
        "torch:ops.aten._flash_attention_forward",
        "torch:ops.aten._efficient_attention_forward",
        "torch:_dynamo.maybe_mark_dynamic",
        "torch:Tensor._version",
        "transformers:TokenizersBackend._encode_plus",
        "transformers:TokenizersBackend._convert_encoding",
        "torch.cuda:_initialized",
        "torch:_C._get_sdp_priority_order",
        "torch:_C._set_sdp_priority_order",
        "torch.autograd:_profiler_enabled",
        "torch:_C._len_torch_dispatch_stack",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers",
        "transformers:PreTrainedModel._no_split_modules",
        "transformers:PreTrainedModel._can_record_outputs",
        "transformers:PreTrainedConfig._attn_implementation",
    ],
)
def test_private_names_that_the_package_uses_still_exist(seam):
    module, path = seam.split(":")
    *owners, name = path.split(".")
    assert hasattr(reduce(getattr, owners, import_module(module)), name)


# Attributes that exist only on instances, or in libraries that are slow to import, by where they are set.
IN_SOURCE = {
    "sentence_transformers/base/data_collator.py": ["_warned_columns", "_get_task_for_column"],
    "accelerate/accelerator.py": ["_optimizers"],
    "sentence_transformers/base/model.py": ["_model_card_text"],
    "torch/nn/modules/module.py": [
        *("_forward_hooks", "_forward_pre_hooks", "_backward_pre_hooks"),
        *("_modules", "_buffers", "_non_persistent_buffers_set"),
    ],
    "torch/utils/data/dataloader.py": ["_iterator", "_workers"],
    "torch/_dynamo/eval_frame.py": ["_orig_mod", "_torchdynamo_orig_callable"],
    "torch/amp/grad_scaler.py": ["_growth_tracker"],
    "torch/distributed/fsdp/_common_utils.py": ["_fsdp_flattened"],
    "torch/distributed/_functional_collectives.py": ["_resolve_group(_name)?"],  # older releases: _resolve_group_name
    "accelerate/hooks.py": ["_hf_hook"],
    "datasets/arrow_dataset.py": ["_indices", "_fingerprint"],
    "datasets/iterable_dataset.py": ["_distributed"],
    "transformers/modeling_utils.py": ["_gradient_checkpointing_func", "_is_hf_initialized"],
    "transformers/configuration_utils.py": ["_commit_hash"],
    "transformers/integrations/peft.py": ["_hf_peft_config_loaded"],
    "transformers/trainer.py": ["_tr_loss", "_globalstep_last_logged"],
    "deepspeed/utils/groups.py": ["_WORLD_GROUP"],
    "deepspeed/utils/mixed_precision_linkage.py": ["_hp_mapping"],
    "deepspeed/utils/tensor_fragment.py": ["set_optim_state_fragment"],
    "deepspeed/runtime/zero/stage3.py": ["grad_position", "get_param_id", "fp32_partitioned_groups_flat"],
    "deepspeed/runtime/zero/partition_parameters.py": ["ds_id"],
    "deepspeed/runtime/fp16/loss_scaler.py": ["cur_iter", "cur_scale", "cur_hysteresis", "last_overflow_iter"],
    "kernels/_internals/layer/*.py": ["_kernel_repo"],
    "transformers/**/*kernel*.py": ["_kernel_funcs", "_kernels_device"],
}


@pytest.mark.parametrize("place", IN_SOURCE)
def test_private_attributes_that_the_package_uses_are_still_set(place):
    library, pattern = place.split("/", 1)
    source = "".join(path.read_text(encoding="utf-8") for path in Path(find_spec(library).origin).parent.glob(pattern))
    assert [name for name in IN_SOURCE[place] if not re.search(rf"\b{name}\b", source)] == []


def test_every_private_name_in_compat_is_guarded():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(compat.__file__).parent.glob("*.py"))
    used = set(re.findall(r"""(?<=[."])_[A-Za-z]\w*[^_\W]\b""", source))
    assert used
    guards = Path(__file__).read_text(encoding="utf-8")
    assert {name for name in used if not re.search(rf"\b{name}", guards)} == set()
