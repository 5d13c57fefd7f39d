"""The forward kernels of Block Attention Residuals.

`finish_block` runs once per source. It sums the block's last output into it and scores it against every later
site's query on the tensor cores, looping over the width for a tile of tokens and sites.
`mix_blocks` reads the finished blocks once for a group of sites and gives each its softmax mixture of them; a
program holds one token's [sites, width] mixtures. A site that opens a block has no other source and is done.
`merge_partial` serves each remaining site. It extends the partial sum, folds it into that mixture by online softmax
and applies the RMSNorm; a program holds one token's row.
"""

import triton
import triton.language as tl

# Rows of the [sites, STATISTICS, tokens] float32 table that the kernels share.
BLOCKS_LOG_SUM = tl.constexpr(0)  # log Σ exp(score) over the finished blocks
LOG_SUM = tl.constexpr(1)  # the same over all sources
MIXTURE_INVERSE_RMS = tl.constexpr(2)
PARTIAL_SCORE = tl.constexpr(3)
PARTIAL_INVERSE_RMS = tl.constexpr(4)
MEAN_WEIGHT_GRAD = tl.constexpr(5)  # Σ p · dp, which the softmax's gradient subtracts
STATISTICS = tl.constexpr(6)

SMALLEST_GAIN = tl.constexpr(2.0**-80)


@triton.jit
def statistic(table: tl.tensor, kind: tl.constexpr, site: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return table + (site * STATISTICS + kind).to(tl.int64) * tokens + token


@triton.jit
def load_query(parameters: tl.tensor, site: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(parameters + 2 * site * WIDTH + column, column < WIDTH, other=0.0)


@triton.jit
def load_gain(parameters: tl.tensor, site: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Never zero, because backward recovers the mixture by dividing the normalised output by it."""
    gain = tl.load(parameters + (2 * site + 1) * WIDTH + column, column < WIDTH, other=0.0)
    return tl.where(tl.abs(gain) < SMALLEST_GAIN, SMALLEST_GAIN, gain)


@triton.jit
def _log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b) + tl.log(1.0 + tl.exp(-tl.abs(a - b)))


@triton.jit(do_not_specialize=["tokens", "sites", "first_site"], do_not_specialize_on_alignment=["scores"])
def finish_block(
    output: tl.tensor,
    partial: tl.tensor | None,
    block: tl.tensor,
    parameters: tl.tensor,
    scores: tl.tensor,
    statistics: tl.tensor,
    tokens: tl.tensor,
    sites: tl.tensor,
    first_site: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SITES: tl.constexpr,
) -> None:
    """`scores` is this block's [sites + 1, tokens]: its score at each later site, and last its inverse RMS."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    site = first_site + tl.program_id(1) * SITES + tl.arange(0, SITES)[None, :]
    stores_block = tl.program_id(1) == 0
    products = tl.zeros((ROWS, SITES), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        offsets, inside = token * WIDTH + column[None, :], (token < tokens) & (column[None, :] < WIDTH)
        value = tl.load(output + offsets, inside, other=0.0)
        if partial is not None:
            value += tl.load(partial + offsets, inside, other=0.0)
        tl.store(block + offsets, value, inside & stores_block)
        squares += value.to(tl.float32) * value.to(tl.float32)

        is_query = (site < sites) & (column[:, None] < WIDTH)
        queries = tl.load(parameters + 2 * site * WIDTH + column[:, None], is_query, other=0.0)
        if value.dtype == tl.float32:
            products = tl.dot(value, queries, products, input_precision="tf32x3")
        else:
            # The values are exact in bfloat16; two terms keep 16 bits of the queries.
            high = queries.to(value.dtype)
            products = tl.dot(value, high, products)
            products = tl.dot(value, (queries - high.to(tl.float32)).to(value.dtype), products)

    inverse_rms = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)
    score = products * inverse_rms
    inside = (token < tokens) & (site < sites)
    tl.store(scores + sites.to(tl.int64) * tokens + token, inverse_rms, (token < tokens) & stores_block)
    tl.store(scores + site.to(tl.int64) * tokens + token, score, inside)
    log_sum = statistic(statistics, BLOCKS_LOG_SUM, site, token, tokens)
    earlier = tl.load(log_sum, inside & (first_site > 0), other=-float("inf"))
    tl.store(log_sum, _log_add_exp(earlier, score), inside)


@triton.jit(do_not_specialize=["tokens", "sites", "num_blocks", "first_site", "first_kept", "group_size"])
def mix_blocks(
    blocks: tl.tensor,
    scores: tl.tensor,
    parameters: tl.tensor,
    statistics: tl.tensor,
    mixtures: tl.tensor,
    normalised: tl.tensor | None,
    tokens: tl.tensor,
    sites: tl.tensor,
    num_blocks: tl.tensor,
    first_site: tl.tensor,
    first_kept: tl.tensor,
    group_size: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SITES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`mixtures` gets the group's members from `first_kept` on; `normalised` gets the first one after its RMSNorm."""
    token = tl.program_id(0).to(tl.int64)
    member, column = tl.arange(0, SITES)[:, None], tl.arange(0, COLUMNS)[None, :]
    site = first_site + tl.minimum(member, group_size - 1)
    log_sum = tl.load(statistic(statistics, BLOCKS_LOG_SUM, site, token, tokens))
    mixture = tl.zeros((SITES, COLUMNS), tl.float32)
    for source in tl.range(num_blocks, num_stages=STAGES):
        value = tl.load(blocks + (source * tokens.to(tl.int64) + token) * WIDTH + column, column < WIDTH, other=0.0)
        score = tl.load(scores + (source * (sites + 1) + site) * tokens.to(tl.int64) + token)
        mixture += tl.exp(score - log_sum) * value.to(tl.float32)

    is_kept = (member >= first_kept) & (member < group_size) & (column < WIDTH)
    tl.store(mixtures + ((member - first_kept).to(tl.int64) * tokens + token) * WIDTH + column, mixture, is_kept)
    if normalised is not None:
        first = tl.sum(tl.where(member == 0, mixture, 0.0), 0, keep_dims=True)
        inverse_rms = tl.rsqrt(tl.sum(first * first) / WIDTH + eps)
        gain = load_gain(parameters, first_site, column, WIDTH)
        tl.store(normalised + token * WIDTH + column, first * inverse_rms * gain, column < WIDTH)
        tl.store(statistic(statistics, MIXTURE_INVERSE_RMS, first_site, token, tokens), inverse_rms)
        tl.store(statistic(statistics, LOG_SUM, site, token, tokens), log_sum, member == 0)


@triton.jit(do_not_specialize=["tokens", "site"])
def merge_partial(
    output: tl.tensor,
    partial: tl.tensor | None,
    new_partial: tl.tensor,
    blocks_mixture: tl.tensor,
    parameters: tl.tensor,
    statistics: tl.tensor,
    normalised: tl.tensor,
    tokens: tl.tensor,
    site: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    offsets, inside = token * WIDTH + column, column < WIDTH
    mixture = tl.load(blocks_mixture + offsets, inside, other=0.0).to(tl.float32)
    blocks_log_sum = tl.load(statistic(statistics, BLOCKS_LOG_SUM, site, token, tokens))
    value = tl.load(output + offsets, inside, other=0.0)
    if partial is not None:
        value += tl.load(partial + offsets, inside, other=0.0)
        tl.store(new_partial + offsets, value, inside)
    value = value.to(tl.float32)

    query = load_query(parameters, site, column, WIDTH)
    key_scale = tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    score = tl.sum(value * query) * key_scale
    log_sum = _log_add_exp(blocks_log_sum, score)
    mixture = tl.exp(blocks_log_sum - log_sum) * mixture + tl.exp(score - log_sum) * value
    gain = load_gain(parameters, site, column, WIDTH)
    inverse_rms = tl.rsqrt(tl.sum(mixture * mixture) / WIDTH + eps)
    tl.store(normalised + offsets, mixture * inverse_rms * gain, inside)

    tl.store(statistic(statistics, LOG_SUM, site, token, tokens), log_sum)
    tl.store(statistic(statistics, MIXTURE_INVERSE_RMS, site, token, tokens), inverse_rms)
    tl.store(statistic(statistics, PARTIAL_SCORE, site, token, tokens), score)
    tl.store(statistic(statistics, PARTIAL_INVERSE_RMS, site, token, tokens), key_scale)
