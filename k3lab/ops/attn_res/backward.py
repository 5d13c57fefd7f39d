"""The backward kernels of Block Attention Residuals.

`site_backward` runs at every site. It takes the gradient through the RMSNorm to the mixture, which it recovers from
the normalised output that the sublayer keeps anyway, and adds the partial sum's share to that sum's gradient.
A fixed number of programs stride over the tokens, a row at a time, each summing its own gradients of query and gain.
`block_backward` runs once per finished block, when all its readers are done. A program holds one row of the block and
loops over those sites' mixture gradients, summing in float32. The block before has the same readers and a few more,
so every other launch serves it too, and its own launch is left with those few.
"""

import triton
import triton.language as tl

from k3lab.ops.attn_res.forward import (
    LOG_SUM,
    MEAN_WEIGHT_GRAD,
    MIXTURE_INVERSE_RMS,
    PARTIAL_INVERSE_RMS,
    PARTIAL_SCORE,
    load_gain,
    load_query,
    statistic,
)


@triton.jit(do_not_specialize=["tokens", "site"])
def site_backward(
    normalised: tl.tensor,
    normalised_grad: tl.tensor,
    direct_mixture_grad: tl.tensor | None,
    partial: tl.tensor | None,
    later_partial_grad: tl.tensor | None,
    parameters: tl.tensor,
    statistics: tl.tensor,
    mixture_grad: tl.tensor,
    mixture_grad_addresses: tl.tensor,
    partial_grad: tl.tensor | None,
    parameter_grads: tl.tensor,
    tokens: tl.tensor,
    site: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program == 0:
        # Left for block_backward. Written from here, the table needs no copy from the host.
        tl.store(mixture_grad_addresses + site, mixture_grad.to(tl.int64))
    column = tl.arange(0, COLUMNS)
    query, gain = load_query(parameters, site, column, WIDTH), load_gain(parameters, site, column, WIDTH)
    inverse_gain = 1.0 / gain
    query_grad, gain_grad = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)

    for token in tl.range(program, tokens, tl.num_programs(0), num_stages=STAGES):
        offsets, inside = tl.cast(token, tl.int64) * WIDTH + column, column < WIDTH
        unit = tl.load(normalised + offsets, inside, other=0.0).to(tl.float32) * inverse_gain
        grad = tl.load(normalised_grad + offsets, inside, other=0.0).to(tl.float32)
        inverse_rms = tl.load(statistic(statistics, MIXTURE_INVERSE_RMS, site, token, tokens))
        if partial is not None:
            value = tl.load(partial + offsets, inside, other=0.0).to(tl.float32)
            log_sum = tl.load(statistic(statistics, LOG_SUM, site, token, tokens))
            score = tl.load(statistic(statistics, PARTIAL_SCORE, site, token, tokens))
            key_scale = tl.load(statistic(statistics, PARTIAL_INVERSE_RMS, site, token, tokens))
            value_grad = tl.zeros((COLUMNS,), tl.float32)
            if later_partial_grad is not None:
                value_grad = tl.load(later_partial_grad + offsets, inside, other=0.0).to(tl.float32)

        gain_grad += grad * unit
        grad *= gain
        grad = (grad - unit * (tl.sum(grad * unit) / WIDTH)) * inverse_rms
        if direct_mixture_grad is not None:
            grad += tl.load(direct_mixture_grad + offsets, inside, other=0.0).to(tl.float32)
        # Every source must see the same rounded gradient, or the softmax's terms would not cancel.
        rounded = grad.to(mixture_grad.dtype.element_ty)
        tl.store(mixture_grad + offsets, rounded, inside)
        grad = rounded.to(tl.float32)
        mean_weight_grad = tl.sum(grad * unit) / inverse_rms
        tl.store(statistic(statistics, MEAN_WEIGHT_GRAD, site, token, tokens), mean_weight_grad)

        if partial is not None:
            weight = tl.exp(score - log_sum)
            product_grad = weight * (tl.sum(grad * value) - mean_weight_grad) * key_scale
            value_grad += weight * grad + product_grad * query - (product_grad * score * key_scale / WIDTH) * value
            tl.store(partial_grad + offsets, value_grad, inside)
            query_grad += product_grad * value

    tl.store(parameter_grads + 2 * program * WIDTH + column, query_grad, column < WIDTH)
    tl.store(parameter_grads + (2 * program + 1) * WIDTH + column, gain_grad, column < WIDTH)


@triton.jit
def _through_softmax(
    value: tl.tensor,
    key_scale: tl.tensor,
    score: tl.tensor,
    site: tl.tensor,
    grad: tl.tensor,
    log_sum: tl.tensor,
    mean_weight_grad: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A source's weight at a site, and the gradient of query · source. Site 0 has one source, and so no gradient."""
    weight = tl.exp(score - log_sum)
    return weight, tl.where(site > 0, weight * (tl.sum(grad * value) - mean_weight_grad) * key_scale, 0.0)


@triton.jit(
    do_not_specialize=["tokens", "sites", "first_site", "end_site", "product_grads_stride"],
    do_not_specialize_on_alignment=["scores", "previous_scores"],
)
def block_backward(
    block: tl.tensor,
    scores: tl.tensor,
    block_grad: tl.tensor,
    product_grads: tl.tensor,
    previous: tl.tensor | None,
    previous_scores: tl.tensor | None,
    previous_grad: tl.tensor | None,
    previous_product_grads: tl.tensor | None,
    queries: tl.tensor,
    statistics: tl.tensor,
    mixture_grad_addresses: tl.tensor,
    product_grads_stride: tl.tensor,
    tokens: tl.tensor,
    sites: tl.tensor,
    first_site: tl.tensor,
    end_site: tl.tensor,
    BEGUN: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`product_grads` [tokens, sites] gets the gradients of query · block. If BEGUN, `block_grad` is added to."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    offsets, inside = token * WIDTH + column, column < WIDTH
    value = tl.load(block + offsets, inside, other=0.0).to(tl.float32)
    key_scale = tl.load(scores + sites.to(tl.int64) * tokens + token)
    value_grad, along_value = tl.zeros((COLUMNS,), tl.float32), 0.0
    if BEGUN:
        value_grad = tl.load(block_grad + offsets, inside, other=0.0).to(tl.float32)
    if previous is not None:
        other = tl.load(previous + offsets, inside, other=0.0).to(tl.float32)
        other_key_scale = tl.load(previous_scores + sites.to(tl.int64) * tokens + token)
        other_grad, along_other = tl.zeros((COLUMNS,), tl.float32), 0.0

    for index in tl.range(first_site, end_site, num_stages=STAGES):
        site = tl.cast(index, tl.int64)
        mixture_grad = tl.multiple_of(tl.load(mixture_grad_addresses + site).to(block.dtype), 16)
        grad = tl.load(mixture_grad + offsets, inside, other=0.0, eviction_policy="evict_first").to(tl.float32)
        query = tl.load(queries + site * WIDTH + column, inside, other=0.0).to(tl.float32)
        log_sum = tl.load(statistic(statistics, LOG_SUM, site, token, tokens))
        mean_weight_grad = tl.load(statistic(statistics, MEAN_WEIGHT_GRAD, site, token, tokens))

        score = tl.load(scores + site * tokens + token)
        weight, product_grad = _through_softmax(value, key_scale, score, site, grad, log_sum, mean_weight_grad)
        tl.store(product_grads + token * product_grads_stride + site, product_grad)
        value_grad = value_grad + weight * grad + product_grad * query
        along_value += product_grad * score
        if previous is not None:
            score = tl.load(previous_scores + site * tokens + token)
            weight, product_grad = _through_softmax(
                other, other_key_scale, score, site, grad, log_sum, mean_weight_grad
            )
            tl.store(previous_product_grads + token * product_grads_stride + site, product_grad)
            other_grad = other_grad + weight * grad + product_grad * query
            along_other += product_grad * score

    tl.store(block_grad + offsets, value_grad - (along_value * key_scale / WIDTH) * value, inside)
    if previous is not None:
        tl.store(previous_grad + offsets, other_grad - (along_other * other_key_scale / WIDTH) * other, inside)
