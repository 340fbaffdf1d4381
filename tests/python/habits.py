"""Things that people do to a model between its steps. Each takes the model, the optimizer and a
generator, and may give a value to compare."""

import copy
import io
import pickle

import torch
from torch import nn


def no_grad(habit):
    return torch.no_grad()(habit)


def any_weight(model, generator):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    return matrices[int(torch.randint(len(matrices), (), generator=generator))]


def like(weight, generator):
    return torch.randn(weight.shape, generator=generator, dtype=weight.dtype) / 3


def scale_through_data(model, optimizer, generator):
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


def assign_data(model, optimizer, generator):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.9


def assign_plain_data(model, optimizer, generator):
    weight = any_weight(model, generator)
    weight.data = like(weight, generator)


def add_plain_tensor(model, optimizer, generator):
    weight = any_weight(model, generator)
    weight.data += like(weight, generator)


def swap_and_restore(model, optimizer, generator):
    weight = any_weight(model, generator)
    backup, weight.data = weight.data, torch.zeros_like(weight.data)
    zeroed = weight.detach().abs().sum()
    weight.data = backup
    return zeroed


@no_grad
def write_rows(model, optimizer, generator):
    weight = any_weight(model, generator)
    weight[0] = 0.1
    weight[-1].fill_(0.25)
    weight[1:3, ::2] *= 2
    weight.data[torch.tensor([2, 0])] += like(weight, generator)[:2]


@no_grad
def write_through_views(model, optimizer, generator):
    weight = any_weight(model, generator)
    weight.view(-1)[3] = 0.5
    weight.T[0].neg_()
    weight.chunk(2)[1].mul_(0.5)
    weight.diagonal().add_(0.1)
    for row in weight:
        row /= 1 + row.norm()


@no_grad
def keep_a_view(model, optimizer, generator):
    weight = any_weight(model, generator)
    row = weight[-1]
    weight.mul_(0.5)
    row.add_(row)
    return row.clone()


@no_grad
def mask(model, optimizer, generator):
    weight = any_weight(model, generator)
    weight[weight.abs() < weight.abs().median()] = 0
    weight.masked_fill_(like(weight, generator) > 0.3, 0.2)
    torch.clamp(weight, -0.4, 0.4, out=weight)


def initialise(model, optimizer, generator):
    weight = any_weight(model, generator)
    drawn = []
    for init in ("normal_", "orthogonal_", "kaiming_uniform_", "trunc_normal_", "xavier_normal_"):
        getattr(nn.init, init)(weight, generator=generator)
        drawn.append(weight.detach().clone())
    nn.init.eye_(any_weight(model, generator))
    return drawn


def reset_a_module(model, optimizer, generator):
    torch.manual_seed(5)
    model.b.reset_parameters()


@no_grad
def add_noise(model, optimizer, generator):
    torch.manual_seed(6)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.01)


def through_a_vector(model, optimizer, generator):
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector * 0.9, model.parameters())
    return vector


def read_statistics(model, optimizer, generator):
    weight = any_weight(model, generator)
    data = weight.detach()
    figures = [weight.norm(), data.norm(1), data.abs().max(), data.mean(), data.std(), data.sum()]
    printed = float(f"{data.norm():.5f}")
    return [
        *map(float, figures),
        printed,
        data.argmax(),
        data.sum(0),
        data.tolist(),
        data.numpy().copy(),
    ]


def load_plain_state(model, optimizer, generator):
    model.load_state_dict({name: like(p, generator) for name, p in model.state_dict().items()})


def save_and_load(model, optimizer, generator):
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    scale_through_data(model, optimizer, generator)
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    return weights


def pickle_a_module(model, optimizer, generator):
    return pickle.loads(pickle.dumps(model.b))(torch.ones(model.b.in_features).to(model.b.weight))


@no_grad
def copy_a_module(model, optimizer, generator):
    twin = copy.deepcopy(model.b)
    twin.weight.mul_(2)
    return twin(torch.ones(twin.in_features).to(twin.weight))


def convert_and_back(model, optimizer, generator):
    model.to("cpu").double().float()


def freeze_or_thaw(model, optimizer, generator):
    model.a.bias.requires_grad_(not model.a.bias.requires_grad)


def replace_a_parameter(model, optimizer, generator):
    model.b.bias = nn.Parameter(like(model.b.bias, generator))
    optimizer.add_param_group({"params": [model.b.bias]})


BETWEEN_STEPS = [
    *(scale_through_data, assign_data, assign_plain_data, add_plain_tensor, swap_and_restore),
    *(write_rows, write_through_views, keep_a_view, mask, initialise, reset_a_module, add_noise),
    *(through_a_vector, read_statistics, load_plain_state, save_and_load, pickle_a_module),
    *(copy_a_module, convert_and_back, freeze_or_thaw, replace_a_parameter),
]


def with_gradient(model, generator):
    matrices = [p for p in model.parameters() if p.dim() == 2 and p.grad is not None]
    return matrices[int(torch.randint(len(matrices), (), generator=generator))]


def clear_gradient_rows(model, optimizer, generator):
    with_gradient(model, generator).grad[1:3] = 0


def assign_gradient(model, optimizer, generator):
    weight = with_gradient(model, generator)
    weight.grad = like(weight, generator)


def decay_by_hand(model, optimizer, generator):
    weight = with_gradient(model, generator)
    weight.grad.data.add_(weight.data, alpha=0.1)


def clip(model, optimizer, generator):
    norms = [
        nn.utils.clip_grad_norm_(model.parameters(), 0.5, order, foreach=foreach)
        for order, foreach in ((2, None), (1, False), ("inf", True))
    ]
    nn.utils.clip_grad_value_(model.parameters(), 0.05)
    return norms


def centre_gradient(model, optimizer, generator):
    gradient = with_gradient(model, generator).grad
    gradient -= gradient.mean(0, keepdim=True)


AFTER_BACKWARD = [clear_gradient_rows, assign_gradient, decay_by_hand, clip, centre_gradient]
