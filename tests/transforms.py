"""Programs that map or differentiate a function, and the accuracy rule for what they give.

A program takes a function from a dict of tensors to a tuple of tensors, and such a dict. It gives a tree of tensors,
all of them derivatives but those under the key "results".
"""

import itertools

import torch
from torch.func import grad, jacrev, vjp, vmap
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map

from headway.testing.accuracy import Standard, full_precision


def pattern(x, phase=0.0):
    """Values like a tensor's that need no generator, and are the same in every dtype."""
    values = torch.arange(x.numel(), device=x.device).mul(1.7).add(phase).sin().half()
    return values.view(x.shape).to(x.dtype)


def loss_of(function):
    """Its gradient by the results depends on them. An LSE of -inf counts as 0."""

    def loss(inputs):
        results = [x.masked_fill(x == -torch.inf, 0) for x in function(inputs)]
        return sum((x * pattern(x) + x * x / 8).sum() for x in results)

    return loss


def _leaves(inputs):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    return leaves, list(leaves.values())


def _along(gradients):
    return sum((x * pattern(x, 1.0)).sum() for x in tree_leaves(gradients))


def _cotangents(results):
    return [torch.stack([pattern(x, phase) for phase in (0.0, 1.0)]) for x in results]


def backward(order):
    def program(function, inputs):
        leaves, given = _leaves(inputs)
        value = loss_of(function)(leaves)
        for i in range(order):
            gradients = torch.autograd.grad(value, given, create_graph=i < order - 1)
            value = _along(gradients)
        return dict(zip(inputs, gradients, strict=True))

    return program


def batched_gradients(function, inputs):
    leaves, given = _leaves(inputs)
    results = function(leaves)
    return torch.autograd.grad(results, given, _cotangents(results), is_grads_batched=True)


def penalty_on_batched_gradients(function, inputs):
    leaves, given = _leaves(inputs)
    results = function(leaves)
    gradients = torch.autograd.grad(results, given, _cotangents(results), is_grads_batched=True, create_graph=True)
    return torch.autograd.grad(_along(gradients), given)


def batched_second_derivatives(function, inputs):
    leaves, given = _leaves(inputs)
    gradients = torch.autograd.grad(loss_of(function)(leaves), given, create_graph=True)
    return torch.autograd.grad(gradients, given, _cotangents(gradients), is_grads_batched=True)


def mapped_vjp(function, inputs):
    results, pull = vjp(function, inputs)
    return vmap(pull)(tuple(_cotangents(results)))


def hessian_product(function, inputs):
    """It differentiates the second backward by its own gradients."""

    def loss(*tensors):
        return loss_of(function)(dict(zip(inputs, tensors, strict=True)))

    return torch.autograd.functional.hvp(loss, tuple(inputs.values()), tuple(map(pattern, inputs.values())))[1]


def hessian(function, inputs):
    """By a factor for each input."""

    def loss(factors):
        return loss_of(function)(
            {name: x * y.to(x.dtype) for (name, x), y in zip(inputs.items(), factors, strict=True)}
        )

    return jacrev(jacrev(loss))(next(iter(inputs.values())).new_ones(len(inputs)))


def backward_of_grad(function, inputs):
    leaves, given = _leaves(inputs)
    return torch.autograd.grad(_along(grad(loss_of(function))(leaves)), given)


PROGRAMS = {
    "grad": lambda function, inputs: grad(loss_of(function))(inputs),
    "vmap of vjp": mapped_vjp,
    "batched gradients": batched_gradients,
    "second": backward(2),
    "third": backward(3),
    "grad of grad": lambda function, inputs: grad(lambda x: _along(grad(loss_of(function))(x)))(inputs),
    "backward of grad": backward_of_grad,
    "hvp": hessian_product,
    "jacrev of jacrev": hessian,
    "penalty on batched gradients": penalty_on_batched_gradients,
    "batched second derivatives": batched_second_derivatives,
}


def samples_of(inputs, names, count=2):
    """The named inputs get a last axis of samples, and the result's `in_dims` say so."""
    stacked = {name: torch.stack([inputs[name].roll(i) for i in range(count)], -1) for name in names}
    return inputs | stacked, ({name: -1 if name in names else None for name in inputs},)


def per_sample(axes):
    """The results, and each sample's gradients of all floating inputs."""

    def program(function, inputs):
        def one(given):
            learned = {name: x for name, x in given.items() if x.is_floating_point()}
            results, pull = vjp(lambda x: function(given | x), learned)
            return {"results": results, "gradients": pull(tuple(map(pattern, results)))}

        return vmap(one, axes)(inputs)

    return program


def verdicts(program, function, definition, inputs):
    """The truth is the program over the definition in float64, and the baseline is that in the inputs' dtypes."""
    with full_precision():
        truths = program(definition, tree_map(lambda x: x.double() if x.is_floating_point() else x, inputs))
        baselines = program(definition, inputs)
    results = tree_flatten_with_path(program(function, inputs))[0]
    every = {}
    for (path, x), truth, baseline in zip(results, tree_leaves(truths), tree_leaves(baselines), strict=True):
        gradient = "results" not in keystr(path)
        every[keystr(path)] = Standard(truth.detach(), [baseline.detach()], baseline.dtype, gradient=gradient).judge(x)
    return every


def assert_accurate(*arguments):
    every = verdicts(*arguments)
    failed = {name: verdict for name, verdict in every.items() if not verdict.ok}
    assert every and not failed, failed


def peak_bytes(call):
    """The most that `call` holds at once, within operators too."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))
