"""One model under regraft and under each of its peers, all with fused AdamW.

A system's name is "DDP", "FSDP2", "DeepSpeed" or "regraft", and then words. A peer may be
"compiled", "checkpointed" or "chunked". regraft takes its budget, further sets, and perhaps
"autocast" or "static".
"""

import os
import types
from unittest import mock

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.modeling_outputs import CausalLMOutput

import regraft

SETS = ["zero3", "schedule"]
VOCABULARY = 8000


def llama(width=512, inner=1408, layers=10, heads=(8, 8), vocabulary=VOCABULARY):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def mixture_of_experts(experts=8):
    """With 8 experts, of about the Llama's size."""
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        moe_intermediate_size=256,
        num_experts=experts,
        num_experts_per_tok=2,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    return Qwen3MoeForCausalLM(config)


def with_chunked_loss(model, input_ids, labels):
    """PyTorch's own, in the place of the model's forward."""
    hidden = model.model(input_ids=input_ids).last_hidden_state.flatten(0, 1)
    targets = functional.pad(labels, (0, 1), value=-100)[:, 1:].flatten()
    options = torch.nn.LinearCrossEntropyOptions()
    loss = functional.linear_cross_entropy(hidden, model.lm_head.weight, targets, options=options)
    return CausalLMOutput(loss=loss)


class System:
    """In bf16 it computes on bf16 copies of f32 weights, unless it is DDP or asks for autocast."""

    def __init__(self, name, model, mesh, bf16=False):
        kind, *words = name.split()
        self.device = mesh.device_type
        self.autocast = bf16 and (kind == "DDP" or "autocast" in words)
        narrow = bf16 and not self.autocast
        if "checkpointed" in words:
            model.gradient_checkpointing_enable()
        if "chunked" in words:
            model.forward = types.MethodType(with_chunked_loss, model)
        if "compiled" in words:
            for block in (*model.model.layers, model.model.norm):
                block.compile()
            model.loss_function = torch.compile(model.loss_function)
        if kind == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        elif kind == "FSDP2":
            policy = MixedPrecisionPolicy(torch.bfloat16 if narrow else None, torch.float32)
            for part in (*model.model.layers, model):
                fully_shard(part, mesh=mesh, mp_policy=policy)
        elif kind == "regraft":
            budget, *more = (word for word in words if word not in ("autocast", "static"))
            options = {"memory_budget": budget} | ({"param_dtype": "bf16"} if narrow else {})
            regraft.compile(model, SETS + more, mesh, options, dynamic="static" not in words)
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        if "offload_optimizer" in words:
            regraft.attach(model, self.optimizer)
        # DeepSpeed puts in a `linear` of its own for the whole process. The others must not get it.
        with mock.patch.object(functional, "linear", functional.linear):
            self.engine = self._deepspeed(mesh, bf16) if kind == "DeepSpeed" else None
            self.linear = functional.linear

    def forward(self, inputs):
        with (
            torch.autocast(self.device, torch.bfloat16, self.autocast),
            mock.patch.object(functional, "linear", self.linear),
        ):
            return (self.engine or self.model)(**inputs).loss

    def step(self, inputs):
        """Gives the loss."""
        loss = self.forward(inputs)
        if self.engine is None:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        else:
            self.engine.backward(loss)
            self.engine.step()
        return loss.item()

    def _deepspeed(self, mesh, bf16):
        """ZeRO-3 on the CPU, in the process group that there is."""
        rank, world = str(mesh.get_rank()), str(mesh.size())
        os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world)
        os.environ.update(LOCAL_SIZE=world, MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        import deepspeed

        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_clipping": 0,
            "bf16": {"enabled": bf16},
            "zero_optimization": {"stage": 3},
            "zero_allow_untested_optimizer": True,
        }
        return deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=config)[0]
