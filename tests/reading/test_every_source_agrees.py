"""A table gives one model however it is written or split, and each row predicts alone as it does in the table."""

import numpy as np
import polars as pl
import pytest

import polyak

WRITERS = {
    "commas": lambda frame, path: frame.write_csv(path),
    "Windows": lambda frame, path: frame.write_csv(
        path, include_bom=True, line_terminator="\r\n", quote_style="always", date_format="%m/%d/%Y"
    ),
    "German": lambda frame, path: frame.write_csv(path, separator=";", decimal_comma=True, date_format="%d.%m.%Y"),
    "tabs": lambda frame, path: frame.write_csv(path, separator="\t", null_value="NA", quote_style="non_numeric"),
    "bars": lambda frame, path: frame.write_csv(path, separator="|", line_terminator="\r"),
    "pandas": lambda frame, path: frame.to_pandas().to_csv(path, index=False, compression="gzip"),
    "JSON lines": lambda frame, path: frame.write_ndjson(path),
    "Parquet": lambda frame, path: frame.write_parquet(path, row_group_size=50),
}
FRAMES = {"Polars frame": lambda frame: frame, "pandas frame": lambda frame: frame.to_pandas()}
LEVELS = ["Köln", "Total", "a, b", 'say "hi"', "two\nlines", "x;y|z", "東京", "#1", "12b"]
COLUMNS = {
    "real": lambda rng, size: rng.normal(size=size) * 10.0 ** rng.integers(-6, 7),
    "thousandths": lambda rng, size: rng.integers(1000, 9999, size) / 1000,
    "count": lambda rng, size: rng.poisson(30, size),
    "flag": lambda rng, size: rng.random(size) < 0.4,
    "day": lambda rng, size: np.datetime64("1995-01-01") + rng.integers(0, 12_000, size),
    "level": lambda rng, size: rng.choice(rng.choice(LEVELS, 4, replace=False), size),
    "code": lambda rng, size: rng.choice(["00501", "02134", "10001", "94103"], size),
}


def generated(rng):
    """Some kinds of column, some with gaps, and sorted by one of them so that the first rows mislead."""
    size = int(rng.integers(120, 300))
    frame = pl.DataFrame({name: COLUMNS[name](rng, size) for name in rng.permutation(list(COLUMNS))[:5]})
    gapped = [
        pl.when(pl.Series(rng.random(size) > 0.1)).then(pl.col(name)) for name in rng.choice(frame.columns, 2, False)
    ]
    targets = [rng.normal(size=size), rng.choice(["no", "yes"], size), rng.choice(["a", "b", "c"], size)]
    frame = frame.with_columns(*gapped, y=targets[rng.integers(3)])
    return frame.sort(rng.choice(frame.columns), descending=bool(rng.integers(2)))


@pytest.mark.parametrize("form", [*WRITERS, *FRAMES])
@pytest.mark.parametrize("seed", range(4))
def test_every_source_gives_the_same_model_and_predictions(tmp_path, seed, form):
    rng = np.random.default_rng(seed)
    frame = generated(rng)
    expected = polyak.fit(frame, target="y", l2=0.01)
    predictions = expected.predict(frame)

    def written(rows, name):
        if form in FRAMES:
            return FRAMES[form](rows)
        WRITERS[form](rows, tmp_path / name)
        return tmp_path / name

    cuts = [0, 1, *np.sort(rng.choice(np.arange(2, frame.height), 2, replace=False)), frame.height]
    parts = [written(frame[cuts[k] : cuts[k + 1]], f"part{k}") for k in rng.permutation(4)]
    for data in (written(frame, "whole"), parts):
        model = polyak.fit(data, target="y", l2=0.01)
        assert list(model.names) == list(expected.names)
        np.testing.assert_allclose(model.predict(written(frame, "whole")), predictions, atol=1e-5)
    model.save(tmp_path / "model")
    loaded, together = polyak.load(tmp_path / "model"), model.predict(frame)
    for row in [0, frame.height - 1, *rng.integers(frame.height, size=4).tolist()]:
        alone = written(frame[row].drop("y"), "row")
        np.testing.assert_allclose([model.predict(alone)[0], loaded.predict(alone)[0]], [together[row]] * 2, atol=1e-10)


def _panel():
    rng = np.random.default_rng(0)
    days, x = rng.integers(0, 12, 300), rng.normal(size=300)
    y = x + rng.normal(size=12)[days] + rng.normal(size=300)
    return pl.DataFrame({"y": y, "x": x, "day": np.datetime64("2024-03-25") + days, "firm": rng.integers(0, 9, 300)})


MIDNIGHT = pl.col("day").cast(pl.Datetime("ns"))


@pytest.mark.parametrize(
    "day",
    [
        MIDNIGHT,
        MIDNIGHT.dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Paris"),
        MIDNIGHT.dt.strftime("%FT%T%.3fZ"),
    ],
    ids=["timestamp", "zoned", "text"],
)
@pytest.mark.parametrize("formula", ["y ~ x:I(day == '2024-03-27') | day", "y ~ x + re(day:firm)"])
def test_a_day_is_one_level_and_one_cluster_however_it_is_typed(tmp_path, day, formula):
    frame = _panel()
    other = frame.with_columns(day)
    frame[:140].write_csv(tmp_path / "a.csv")
    other[140:].write_parquet(tmp_path / "b.parquet")
    whole, split = (polyak.fit(data, formula=formula, cluster=["firm", "day"]) for data in (frame, tmp_path))
    np.testing.assert_allclose(split.stderr[0], whole.stderr[0], rtol=1e-6)
    expected = whole.predict(frame)
    for model, rows in [(whole, other), (split, frame), (split, other)]:
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-6)
        assert model.predict_one(rows.row(0, named=True)) == pytest.approx(expected[0], abs=1e-6)


@pytest.mark.parametrize("name", ["a.csv", "c.csv"])
def test_a_categorical_type_in_one_part_leaves_the_others_tidied(tmp_path, name):
    frame = _panel()
    frame[:140].with_columns(pl.col("firm") * 1.0).write_csv(tmp_path / name)
    frame[140:].with_columns(pl.col("firm").cast(str).cast(pl.Categorical)).write_parquet(tmp_path / "b.parquet")
    whole, split = (polyak.fit(data, formula="y ~ x + C(firm)") for data in (frame, tmp_path))
    assert split.names == whole.names
    np.testing.assert_allclose(split.coef, whole.coef, atol=1e-6)


def test_the_spellings_of_one_level_are_one_cluster():
    frame = _panel().with_columns(pl.col("firm").replace_strict(range(9), [f"Acme {c}" for c in "ABCDEFGHI"]))
    shouted = pl.concat([frame[:140], frame[140:].with_columns(pl.col("firm").str.to_uppercase())])
    tidy, mixed = (polyak.fit(data, formula="y ~ x", cluster="firm") for data in (frame, shouted))
    np.testing.assert_allclose(mixed.stderr, tidy.stderr)
