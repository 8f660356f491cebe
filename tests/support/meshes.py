"""mBART in plain torch code, on a mesh. Nothing here knows fairseq or this package."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support import legacy

WIDTH, HEAD, INNER, ROWS = 32, 8, 44, 80


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, memory, allowed):
        q, k, v = (
            t.unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for t in (self.q_proj(x), self.k_proj(memory), self.v_proj(memory))
        )
        return self.out_proj(F.scaled_dot_product_attention(q, k, v, allowed).transpose(1, 2).flatten(2))


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH, bias=False)
        self.register_buffer("gain", torch.empty(1), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.up.weight)
        nn.init.constant_(self.gain, 0.5)

    def forward(self, x):
        return x + self.gain * self.up(self.down(x))


class Layer(nn.Module):
    def __init__(self, crosses, adapted):
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        if crosses:
            self.encoder_attn, self.encoder_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.fc1, self.fc2, self.final_layer_norm = (
            nn.Linear(WIDTH, INNER),
            nn.Linear(INNER, WIDTH),
            nn.LayerNorm(WIDTH),
        )
        self.adapter = Adapter() if adapted else nn.Identity()

    def forward(self, x, allowed, memory, memory_allowed):
        normed = self.self_attn_layer_norm(x)
        x = x + self.self_attn(normed, normed, allowed)
        if memory is not None:
            x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), memory, memory_allowed)
        return self.adapter(x + self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))))


class Stack(nn.Module):
    def __init__(self, embedding, crosses, adapted):
        super().__init__()
        self.embed_tokens, self.embed_positions = embedding, nn.Embedding(66, WIDTH, padding_idx=1)
        self.layernorm_embedding, self.layer_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(Layer(crosses, adapted) for _ in range(2))

    def forward(self, tokens, allowed, memory=None, memory_allowed=None):
        real = tokens.ne(1)
        x = self.layernorm_embedding(
            self.embed_tokens(tokens) * WIDTH**0.5 + self.embed_positions(real.cumsum(1) * real + 1)
        )
        for layer in self.layers:
            x = layer(x, allowed, memory, memory_allowed)
        return self.layer_norm(x)


class Mbart(nn.Module):
    def __init__(self, adapted=False):
        super().__init__()
        embedding = nn.Embedding(ROWS, WIDTH, padding_idx=1)
        self.encoder, self.decoder = Stack(embedding, False, adapted), Stack(embedding, True, False)
        self.decoder.output_projection = nn.Linear(WIDTH, ROWS, bias=False)
        self.decoder.output_projection.weight = embedding.weight

    def forward(self, arrays):
        source, previous = torch.tensor(arrays["src_tokens"]), torch.tensor(arrays["prev_output_tokens"])
        real, causal = (
            source.ne(1)[:, None, None],
            torch.ones(previous.shape[1], previous.shape[1], dtype=torch.bool).tril(),
        )
        return self.decoder.output_projection(self.decoder(previous, causal, self.encoder(source, real), real))


def distributed(model, shape):
    """With its optimizer, on a mesh of data-parallel by tensor-parallel ranks."""
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        for layer in (*model.encoder.layers, *model.decoder.layers):
            if shape[1] > 1:
                plan = {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()}
                plan.update(
                    {f"self_attn.{part}_proj": ColwiseParallel() for part in "qkv"},
                    **{"self_attn.out_proj": RowwiseParallel()},
                )
                parallelize_module(layer, mesh["tensor"], plan)
            fully_shard(layer, mesh=mesh["data"])
        fully_shard(model, mesh=mesh["data"])
    return model, torch.optim.AdamW(model.parameters(), foreach=False)


def load(model, optimizer, folder, key="optimizer"):
    state = dict(zip(("model", key), get_state_dict(model, optimizer)))
    dist.checkpoint.load(state, checkpoint_id=str(folder))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state[key])


def save(model, optimizer, folder):
    dist.checkpoint.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=str(folder))


def step(model, optimizer):
    """The step that the old release took."""
    arrays = legacy.arrays("mbart_like", "next_step")
    F.cross_entropy(model(arrays).flatten(0, 1), torch.tensor(arrays["target"]).flatten(), ignore_index=1).backward()
    optimizer.step()


def results(model):
    with torch.no_grad():
        weights = {
            name: value.full_tensor() if hasattr(value, "full_tensor") else value
            for name, value in model.state_dict().items()
        }
        return {"weights": weights, "logits": model(legacy.arrays("mbart_like")).numpy()}
