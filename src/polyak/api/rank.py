"""Find the columns that others determine, and restate those that others nearly determine.

A Gram matrix squares the condition number, so it is used only to say which columns are in doubt. Their residuals on
the other columns are then worked out from the rows, and a QR factorisation of those residuals gives the verdict.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import cho_factor, cho_solve, lapack

from polyak.engine.rows import Coded, Dense, Sparse, frozen
from polyak.engine.select import select_columns
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.design import Design
from polyak.objective.digits import rounding_steps, stored_values
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers import costs
from polyak.solvers.direct import is_tiny
from polyak.solvers.newton import MATRIX_LIMIT, sums_whole_gram
from polyak.solvers.shrunk.curvature import narrow_part
from polyak.solvers.textbook.stochastic import is_kept

_JITTER = 1e-10  # above the rounding in a Gram matrix with a unit diagonal, so that it can always be factorised
_DOUBT = 1e8  # a condition number of the Gram matrix, beyond which a Hessian keeps under half its digits
_TINY_DOUBT = 1e4  # the same for tiny least squares, which is expected to keep nearly all
_QR_ROUNDING = 2e-13  # the share of its terms that rounding can leave of an exact dependency
_SINGLE_ROUNDING = 1e-6  # the same in float32, where the columns may have been summed and then standardised
_SUM_ROUNDING = 1e-15  # the same for working out one residual, whose error is passed on to those found from it
_DUST = 1e-8  # the share of a dependency under which a column is taken to play no part in it
_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN = 2000, 4  # enough to clear most designs of doubt
_PASSES = 7  # four to settle the rank, and three left for the fit
_COSTLY_GRAM = 9  # passes, beyond which it is worth one pass to try to do without the whole Gram matrix
_RARE_ROWS = 100  # added to the sample for each column in doubt
_TILE_VALUES = 1 << 18  # of rows made dense at once


@dataclass(frozen=True)
class Rank:
    """A problem restated on independent, well-conditioned columns, and the way back to the user's columns."""

    problem: Problem
    aliased: np.ndarray  # marks the parameters held at zero, one for each dependency
    null: np.ndarray  # [dependency, 1 + column]: changes of the user's coefficients that change no margin
    basis: np.ndarray | None = None  # the user's coefficients are basis·theta, if some column was replaced

    def to_user(self, theta: np.ndarray) -> np.ndarray:
        return self.restated(self.problem.design.centring.uncentred(theta))

    def restated(self, theta: np.ndarray) -> np.ndarray:
        """Uncentred coefficients of the problem's columns, as those of the user's."""
        return theta if self.basis is None else theta @ self.basis.T

    def from_user(self, theta: np.ndarray) -> np.ndarray:
        theta = theta if self.basis is None else np.linalg.solve(self.basis, theta.T).T
        return self.problem.design.centring.centred(theta)


def find_rank(problem: Problem, passes: float, may_replace: bool) -> Rank:
    """Examine the unpenalised columns, within this many passes. Of columns that are dependent, the last is aliased."""
    design, size = problem.design, problem.design.width + 1
    candidates = np.flatnonzero(unrestrained(problem) & problem.movable)
    rank = Rank(problem, np.zeros(size, bool), np.zeros((0, size)))
    if size > MATRIX_LIMIT and design.vocabularies and candidates.any():  # the null vectors stop short of the words
        rank = find_rank(narrow_part(problem, design.vocabularies[0].start), passes, may_replace=False)
        aliased = np.pad(rank.aliased, (0, size - len(rank.aliased)))
        return Rank(replace(problem, free=problem.free & ~aliased), aliased, rank.null)
    if not candidates.any() or size > MATRIX_LIMIT:
        return rank
    count, limit = max(_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN * size), _DOUBT
    if is_tiny(problem):  # its solver wants the Gram matrix of all the rows anyway
        count, limit = design.size, _TINY_DOUBT
    is_wanted = count < design.size and may_replace and passes == np.inf and sums_whole_gram(problem)
    examined = design if is_wanted else design.on(design.sample(count).block)
    doubtful = in_doubt(gram := design_gram(examined), candidates, limit)
    may_read_all = passes >= _PASSES or (may_replace and is_kept(problem))  # so few rows cost no pass
    if len(doubtful) and examined.size < design.size and may_read_all:  # other rows may tell the columns apart
        if passes > _PASSES and _is_cleared_by_rare_rows(problem, examined, candidates, doubtful):
            return rank
        examined = design if passes >= _PASSES else design.on(design.sample(design.size).block)
        doubtful = in_doubt(gram := design_gram(examined), candidates, _DOUBT)
    if not len(doubtful):
        return rank

    vectors, exact, dust = _settle(examined, gram, np.setdiff1d(candidates, doubtful), doubtful)
    if examined.size == design.size:
        aliased = np.isin(np.arange(size), doubtful[exact])
        null = without_dust(vectors[exact], gram, design.centring, dust[exact, None])
        rank = Rank(replace(problem, free=problem.free & ~aliased), aliased, null)
    if exact.all() or not may_replace:
        return rank
    return _with_residuals(rank, doubtful[~exact], vectors[~exact])


def unrestrained(problem: Problem) -> np.ndarray:
    """Mark the parameters that no penalty or bound holds back, which only the data can settle."""
    penalty = problem.penalty
    return penalty.exempt & np.isinf(penalty.lower) & np.isinf(penalty.upper)


def design_gram(design: Design) -> np.ndarray:
    """The design's Gram matrix, which must be finite."""
    gram = design.gram()
    if not np.isfinite(gram).all():
        design.check_finite()
        raise FloatingPointError
    return gram


def in_doubt(gram: np.ndarray, columns: np.ndarray, limit: float) -> np.ndarray:
    """Those of these columns that the ones before them determine, as far as a Gram matrix can tell."""
    sizes = np.sqrt(gram.diagonal()[columns])
    scale = np.divide(1, sizes, out=np.zeros(len(sizes)), where=sizes > 0)
    scaled = (gram if len(columns) == len(gram) else gram.take(columns, 0).take(columns, 1)) * scale
    scaled *= scale[:, None]
    scaled.flat[:: len(columns) + 1] += _JITTER
    root, failed = lapack.dpotrf(scaled.T, lower=True, overwrite_a=True)
    if failed:
        raise FloatingPointError
    # Each row of the inverse holds a column's regression on those before it, divided by the size of the residual.
    inverse = lapack.dtrtri(root, lower=True, overwrite_c=True)[0]
    return columns[np.einsum("ij,ij->i", inverse, inverse) > limit]


def residual_vectors(gram: np.ndarray, sound: np.ndarray, dependent: np.ndarray) -> np.ndarray:
    """For each dependent column, the coefficients that give its residual on the sound columns."""
    vectors = np.zeros((len(dependent), len(gram)))
    vectors[np.arange(len(dependent)), dependent] = 1
    return vectors - _regression(gram, sound, gram[dependent])


def without_dust(vectors: np.ndarray, gram: np.ndarray, centring: Centring, share: np.ndarray | float) -> np.ndarray:
    """Uncentre null vectors, and set to zero each entry that is under this share of its vector."""
    sizes = np.sqrt(gram.diagonal())
    terms = np.abs(vectors) * sizes
    least = share * terms.sum(axis=tuple(range(1, terms.ndim)), keepdims=True)
    vectors = centring.uncentred(np.where((terms > least) | (sizes == 0), vectors, 0))
    cancelled = share * (np.abs(vectors[..., 1:]) @ (sizes[1:] + np.abs(centring.centre)))[..., None]
    vectors[..., :1] *= np.abs(vectors[..., :1]) > cancelled
    return vectors


def _is_cleared_by_rare_rows(problem: Problem, sample: Design, candidates: np.ndarray, doubtful: np.ndarray) -> bool:
    """Add to the sample the rows that most break the dependencies which it suggests, and look again.

    A column that few rows use is the usual cause of doubt, and a pass finds those for less than the whole Gram matrix.
    """
    design, gram = problem.design, sample.gram()
    if costs.gram_per_row(problem) * design.size < _COSTLY_GRAM * costs.one_pass(problem):
        return False
    sizes = np.sqrt(gram.diagonal()[doubtful])
    shares = np.random.default_rng(0).uniform(1, 2, len(sizes)) / np.where(sizes > 0, sizes, 1)
    mixture = shares @ residual_vectors(gram, np.setdiff1d(candidates, doubtful), doubtful)
    share = min(_RARE_ROWS * len(doubtful), sample.size) / design.size
    rare = design.on(Block.join(design.reduce(partial(_furthest, mixture, share))))
    return not len(in_doubt(gram + design_gram(rare), candidates, _DOUBT))


def _settle(
    design: Design, gram: np.ndarray, sound: np.ndarray, doubtful: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each doubtful column's residual vector, whether that residual is mere rounding, and its share of dust."""
    sizes, single = np.sqrt(gram.diagonal()), _rounded_to_single(design, doubtful)
    # The stored values were themselves rounded, in proportion to their distance from zero.
    eps = np.where(single, np.finfo(np.float32).eps, np.finfo(np.float64).eps)
    rounding = np.where(single, _SINGLE_ROUNDING, _QR_ROUNDING) * sizes
    rounding += eps * (sizes + np.abs(np.r_[0, design.centring.centre]))
    vectors, exact = residual_vectors(gram, sound, doubtful), np.ones(len(doubtful), bool)

    # Most dependencies are exact, and one random mixture of them all is enough to show it.
    noise = (np.abs(vectors) * rounding).sum(axis=1)
    mixture = np.random.default_rng(0).uniform(1, 2, len(noise)) / np.where(sizes[doubtful] > 0, noise, np.inf)
    if mixture.any() and design.reduce(partial(_sum_of_squares, mixture @ vectors)) > design.weight:
        vectors -= _regression(gram, sound, design.reduce(partial(_cross_products, vectors)) / design.weight)
        triangle = design.reduce(partial(_triangle, vectors), _stacked_triangle) / np.sqrt(design.weight)
        summed = _SUM_ROUNDING * np.abs(vectors) @ sizes
        for j, residual in enumerate(triangle.T):  # Gram-Schmidt, which passes over the columns that add nothing
            for k in np.flatnonzero(~exact):
                length = np.linalg.norm(triangle[:, k])
                if abs(along := triangle[:, k] @ residual / length) > noise[j]:
                    residual -= along / length * triangle[:, k]
                    vectors[j] -= along / length * vectors[k]
                    summed[j] += abs(along) / length * summed[k]
                    noise[j] = np.abs(vectors[j]) @ rounding[j] + summed[j]
            exact[j] = np.linalg.norm(residual) <= noise[j]
    return vectors, exact, np.maximum(_DUST, noise / np.maximum(np.abs(vectors) @ sizes, 1e-300))


def _rounded_to_single(design: Design, doubtful: np.ndarray) -> np.ndarray:
    """Mark, as [doubtful, 1 + column], the terms of each dependency that have only float32's digits.

    The terms of a doubtful column that has more digits are exact, since it was worked out from them as they stand.
    """
    if design.storage[0].dtype == np.float32:
        return np.ones((len(doubtful), design.width + 1), bool)
    values = stored_values(design)
    with np.errstate(over="ignore"):
        fits = (values.astype(np.float32) == values).all(axis=0)
    return np.outer(fits[doubtful], fits & (rounding_steps(values) > 0))


def _regression(gram: np.ndarray, columns: np.ndarray, products: np.ndarray) -> np.ndarray:
    coefficients = np.zeros(products.shape)
    if len(columns):
        coefficients[:, columns] = cho_solve(cho_factor(gram[np.ix_(columns, columns)]), products[:, columns].T).T
    return coefficients


def _with_residuals(rank: Rank, parameters: np.ndarray, vectors: np.ndarray) -> Rank:
    """Replace these columns by their residuals, which span the same margins and are already centred."""
    design, columns = rank.problem.design, parameters - 1
    basis, centre = np.eye(design.width + 1), design.centring.centre.copy()
    basis[:, parameters], centre[columns] = design.centring.uncentred(vectors).T, 0
    restated = design.map(partial(_replace_columns, design.centring, columns, vectors))
    restated.centring = Centring(frozen(centre))
    restated.categories = [c for c in design.categories if not ((c.start <= columns) & (columns < c.stop)).any()]
    return replace(rank, problem=replace(rank.problem, design=restated), basis=basis)


def _replace_columns(centring: Centring, columns: np.ndarray, vectors: np.ndarray, block: Block) -> Block:
    rows, values = block.rows, _residuals(vectors, DesignRows(block, centring))
    if isinstance(rows, Dense | Coded) and columns.max() < rows[0].shape[1]:
        numbers = rows[0].copy()
        numbers[:, columns] = values
        return block._replace(rows=type(rows)(frozen(numbers), *rows[1:]))
    others = np.delete(np.arange(rows.shape[1]), columns)
    rest = select_columns(rows, others)
    assert isinstance(rest, Sparse)
    ends = rest.starts[1:].astype(np.intp).repeat(len(columns))
    places = frozen(np.insert(others[rest.columns], ends, np.tile(columns, block.size)), np.uint32)
    starts = frozen(rest.starts + len(columns) * np.arange(block.size + 1, dtype=np.uint64))
    return block._replace(
        rows=Sparse(frozen(np.insert(rest.values, ends, values.ravel())), places, starts, rows.shape[1])
    )


def _residuals(vectors: np.ndarray, rows: DesignRows) -> np.ndarray:
    """The products as [row, vector]. The rows are centred first, as these sums cancel to few digits."""
    tiles = rows.split(1 + rows.size * vectors.shape[1] // _TILE_VALUES)
    return np.concatenate([tile.dense() @ vectors.T for tile in tiles])


def _furthest(vector: np.ndarray, share: float, rows: DesignRows) -> list[Block]:
    """The given share of the rows that reach furthest along the vector."""
    reach = np.abs(rows.products(vector[None])[0])
    last = min(int(share * rows.size), rows.size - 1)
    return [rows.block.take(np.argpartition(-reach, last)[: last + 1])] if rows.size else []


def _sum_of_squares(vector: np.ndarray, rows: DesignRows) -> float:
    return float(rows.products(vector[None])[0] ** 2 @ rows.weights)


def _cross_products(vectors: np.ndarray, rows: DesignRows) -> np.ndarray:
    return rows.transposed(_residuals(vectors, rows).T * rows.weights)


def _triangle(vectors: np.ndarray, rows: DesignRows) -> np.ndarray:
    return _stacked_triangle(_residuals(vectors, rows) * np.sqrt(rows.weights)[:, None])


def _stacked_triangle(*matrices: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.qr(np.vstack(matrices), mode="r"))
