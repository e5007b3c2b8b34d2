"""The fused operation's two passes, on float32 images by row, height, width and channel.

Each is compiled once, for all shapes, and kept in Numba's cache.
"""

from typing import Any

import numpy as np

from safl.learning.fused.simd import LANES, fma, if_greater, load, njit, splat, store

_compiled = njit(cache=True, nogil=True, error_model="numpy")
_inlined = njit(inline="always")

_FILTERS = 3  # at once, times 4 positions: as many sums as 16 registers hold
_PIECES = 5  # vectors of a patch that are summed at once
_LOST = 4  # in place of the winning position, where ReLU lets none through

at = np.uint64  # an index that cannot be negative needs no check for that


@_compiled
def forward(images: Any, weight: Any, bias: Any, pad_y: int, pad_x: int) -> tuple[Any, Any, bool]:
    """The pooled images, each value's winning position, and whether all was finite.

    A vector holds one value of several images, so a layer of few channels wastes no lane.
    """
    count, height, width, channels = images.shape
    filters, _, kernel_y, kernel_x = weight.shape
    rows, columns = (
        (height + 2 * pad_y - kernel_y + 1) // 2,
        (width + 2 * pad_x - kernel_x + 1) // 2,
    )
    blocks, span = -(-filters // _FILTERS), kernel_x * channels
    right = channels * LANES
    down = (width + 2 * pad_x) * right
    packed = _by_filter_block(weight, blocks)
    offsets = np.zeros(blocks * _FILTERS, np.float32)
    offsets[:filters] = bias
    pooled = np.empty((count, rows, columns, filters), np.float32)
    winners = np.empty((-(-count // LANES), rows * columns * len(offsets) * LANES), np.uint8)
    tile = _aligned((height + 2 * pad_y) * down)
    best, places = _aligned(winners.shape[1]), _aligned(winners.shape[1])
    zero = poison = splat(0.0)  # any infinity or NaN turns the latter into NaN
    for first in range(0, count, LANES):
        _into_lanes(images[first : first + LANES], tile, pad_y * down + pad_x * right, down)
        for start in range(0, len(tile), LANES):
            poison = fma(load(tile, start), zero, poison)
        for pixel in range(rows * columns):
            corner = 2 * (pixel // columns * down + pixel % columns * right)
            for block in range(blocks):
                a0 = a1 = a2 = a3 = splat(offsets[_FILTERS * block])
                b0 = b1 = b2 = b3 = splat(offsets[_FILTERS * block + 1])
                c0 = c1 = c2 = c3 = splat(offsets[_FILTERS * block + 2])
                for y in range(kernel_y):
                    for step in range(span):
                        w = _FILTERS * ((block * kernel_y + y) * span + step)
                        a, b, c = (
                            splat(packed[at(w)]),
                            splat(packed[at(w + 1)]),
                            splat(packed[at(w + 2)]),
                        )
                        start = corner + y * down + step * LANES
                        x = load(tile, start)
                        a0, b0, c0 = fma(x, a, a0), fma(x, b, b0), fma(x, c, c0)
                        x = load(tile, start + right)
                        a1, b1, c1 = fma(x, a, a1), fma(x, b, b1), fma(x, c, c1)
                        x = load(tile, start + down)
                        a2, b2, c2 = fma(x, a, a2), fma(x, b, b2), fma(x, c, c2)
                        x = load(tile, start + down + right)
                        a3, b3, c3 = fma(x, a, a3), fma(x, b, b3), fma(x, c, c3)
                to = (pixel * blocks + block) * _FILTERS * LANES
                poison = _pool(a0, a1, a2, a3, best, places, to, poison)
                poison = _pool(b0, b1, b2, b3, best, places, to + LANES, poison)
                poison = _pool(c0, c1, c2, c3, best, places, to + 2 * LANES, poison)
        _out_of_lanes(best, pooled[first : first + LANES], len(offsets))
        group = winners[first // LANES]
        for index in range(len(group)):
            group[index] = np.int32(places[index])
    store(best, 0, poison)
    return pooled, winners, not np.isnan(best[:LANES].sum())


@_compiled
def backward(
    images: Any, weight: Any, gradient: Any, winners: Any, pad_y: int, pad_x: int, to_images: bool
) -> tuple[Any, Any, Any, bool]:
    """The gradients of the images, the weight and the bias, and whether `gradient` was finite.

    A vector holds a piece of one row of a patch. Rows are filled up to whole vectors.
    """
    count, height, width, channels = images.shape
    filters, _, kernel_y, kernel_x = weight.shape
    _, rows, columns, _ = gradient.shape
    pixels, down = rows * columns, (width + 2 * pad_x) * channels
    per_row = -(-kernel_x * channels // LANES)
    pieces = np.arange(-(-kernel_y * per_row // _PIECES) * _PIECES)
    in_filter, size = pieces * LANES, len(pieces) * LANES
    in_image = np.where(
        pieces < kernel_y * per_row, pieces // per_row * down + pieces % per_row * LANES, 0
    )
    corners = 2 * (np.arange(pixels) // columns * down + np.arange(pixels) % columns * channels)
    shifts = np.array([0, channels, down, down + channels, 0])

    filter_rows, sums = _aligned(filters * size), _aligned(filters * size)
    order = _order_of_weights(weight, size, per_row * LANES)
    filter_rows[order] = weight.ravel()
    image = _aligned((height + 2 * pad_y) * down + LANES)
    of_image, inside = _aligned(len(image)), pad_y * down + pad_x * channels
    of_images = np.empty((count * to_images, height, width, channels), np.float32)
    of_bias = np.zeros(filters, np.float32)
    starts = np.empty((5, max(pixels, filters)), np.int64)
    scales, found = np.empty(starts.shape, np.float32), np.zeros(5, np.int64)
    stride = winners.shape[1] // pixels

    for number in range(count):
        given, won = gradient[number].ravel(), winners[number // LANES, number % LANES :]
        lines = images[number].reshape(height, -1)
        for y in range(height):
            _copy(lines[y], image[inside + y * down :])
        for each in range(filters):
            terms = 0
            for pixel in range(pixels):
                place = won[at(pixel * stride + each * LANES)]
                starts[0, at(terms)] = corners[pixel] + shifts[place]
                scales[0, at(terms)] = given[at(pixel * filters + each)]
                terms += place != _LOST
            of_bias[each] += _total(scales[0, :terms])
            _add_sum(image, in_image, starts, scales, 0, terms, sums, in_filter, each * size)
        if not to_images:
            continue
        of_image[:] = 0
        for pixel in range(pixels):
            found[:] = 0
            for each in range(filters):
                place = won[at(pixel * stride + each * LANES)]
                starts[place, at(found[place])] = each * size
                scales[place, at(found[place])] = given[at(pixel * filters + each)]
                found[place] += 1
            for place in range(4):
                if found[place]:
                    to = corners[pixel] + shifts[place]
                    _add_sum(
                        filter_rows,
                        in_filter,
                        starts,
                        scales,
                        place,
                        found[place],
                        of_image,
                        in_image,
                        to,
                    )
        lines = of_images[number].reshape(height, -1)
        for y in range(height):
            _copy(of_image[inside + y * down :][: width * channels], lines[y])
    of_weight = sums[order].reshape(weight.shape)
    return of_images, of_weight, of_bias, np.isfinite(_total(gradient.ravel()))


@_inlined
def _add_sum(
    source: Any,
    pieces: Any,
    starts: Any,
    scales: Any,
    row: int,
    terms: int,
    target: Any,
    target_pieces: Any,
    to: int,
) -> None:
    """Adds to one patch of `target` a sum of scaled patches of `source`."""
    for first in range(0, len(pieces), _PIECES):
        p0, p1, p2 = pieces[at(first)], pieces[at(first + 1)], pieces[at(first + 2)]
        p3, p4 = pieces[at(first + 3)], pieces[at(first + 4)]
        s0 = s1 = s2 = s3 = s4 = splat(0.0)
        for term in range(terms):
            start, scale = starts[row, term], splat(scales[row, term])
            s0 = fma(load(source, start + p0), scale, s0)
            s1 = fma(load(source, start + p1), scale, s1)
            s2 = fma(load(source, start + p2), scale, s2)
            s3 = fma(load(source, start + p3), scale, s3)
            s4 = fma(load(source, start + p4), scale, s4)
        _add(target, to + target_pieces[at(first)], s0)
        _add(target, to + target_pieces[at(first + 1)], s1)
        _add(target, to + target_pieces[at(first + 2)], s2)
        _add(target, to + target_pieces[at(first + 3)], s3)
        _add(target, to + target_pieces[at(first + 4)], s4)


@njit(forceinline=True, _nrt=False)
def _add(target: Any, start: int, vector: Any) -> None:
    store(target, start, fma(vector, splat(1.0), load(target, start)))


@njit(forceinline=True, _nrt=False)
def _pool(v0: Any, v1: Any, v2: Any, v3: Any, best: Any, places: Any, to: int, poison: Any) -> Any:
    """As in torch, the first of equal values wins."""
    zero = top = splat(0.0)
    place = splat(_LOST)
    place, top = if_greater(v0, top, splat(0), place), if_greater(v0, top, v0, top)
    place, top = if_greater(v1, top, splat(1), place), if_greater(v1, top, v1, top)
    place, top = if_greater(v2, top, splat(2), place), if_greater(v2, top, v2, top)
    place, top = if_greater(v3, top, splat(3), place), if_greater(v3, top, v3, top)
    store(best, to, top)
    store(places, to, place)
    return fma(fma(v0, zero, v1), zero, fma(fma(v2, zero, v3), zero, poison))


@njit
def _into_lanes(images: Any, tile: Any, inside: int, down: int) -> None:
    lines = images.reshape(len(images), images.shape[1], -1)
    for y in range(lines.shape[1]):
        for lane in range(len(lines)):
            for x in range(lines.shape[2]):
                tile[at(inside + y * down + x * LANES + lane)] = lines[lane, y, x]


@njit
def _out_of_lanes(best: Any, pooled: Any, stride: int) -> None:
    pixels = pooled.reshape(len(pooled), -1, pooled.shape[3])
    for pixel in range(pixels.shape[1]):
        for each in range(pixels.shape[2]):
            for lane in range(len(pixels)):
                pixels[lane, pixel, each] = best[at((pixel * stride + each) * LANES + lane)]


@njit
def _by_filter_block(weight: Any, blocks: int) -> Any:
    _, channels, kernel_y, kernel_x = weight.shape
    packed = np.zeros((blocks, kernel_y, kernel_x, channels, _FILTERS), np.float32)
    for each, channel, y, x in np.ndindex(weight.shape):
        packed[each // _FILTERS, y, x, channel, each % _FILTERS] = weight[each, channel, y, x]
    return packed.ravel()


@njit
def _order_of_weights(weight: Any, size: int, row: int) -> Any:
    """Where each weight lies when filters are laid out as patches."""
    order = np.empty(weight.shape, np.uint64)
    for each, channel, y, x in np.ndindex(weight.shape):
        order[each, channel, y, x] = each * size + y * row + x * weight.shape[1] + channel
    return order.ravel()


@njit(fastmath={"reassoc"})
def _total(values: Any) -> Any:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index]
    return total


@njit
def _copy(source: Any, target: Any) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@njit
def _aligned(size: int) -> Any:
    """Zeros that begin on a line of the cache, so that no whole vector lies across two."""
    spare = np.zeros(size + 16, np.float32)
    return spare[-np.int64(spare.ctypes.data // 4) % 16 :][:size]
