"""text(): its features against scikit-learn's, its vocabulary, its ridge, and what is taken for prose."""

import json
import uuid

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import polyak
from polyak.api import priors, separation
from polyak.cli import run
from polyak.features.columns import Column
from polyak.features.dataset import Roles
from polyak.features.formula.parse import parse
from polyak.features.load import encode, load, restore_encoding
from polyak.features.text import tokens, vocabulary
from polyak.io import frames, spool
from polyak.io.files import columnar
from polyak.io.read import read_batches

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiouéя"]
WORDS = np.array([a + b for a in SYLLABLES for b in SYLLABLES])


def reviews(rows=400, seed=0, words=300):
    """Words follow Zipf's law, and "good" and "bad" move the score."""
    rng, shares = np.random.default_rng(seed), 1 / np.arange(1, words + 1)
    mood, x, shop = rng.choice([-1, 1], rows), rng.normal(size=rows), rng.choice(["a", "b", "c"], rows)
    bodies = [
        " ".join(rng.choice(WORDS[:words], rng.integers(4, 20), p=shares / shares.sum())).capitalize()
        + (", GOOD!" if sign > 0 else " (bad).")
        for sign in mood
    ]
    y = mood + 2 * x + (shop == "b") + 0.3 * rng.normal(size=rows)
    return pl.DataFrame({"body": bodies, "x": x, "shop": shop, "y": y})


def loaded(data, formula=None, **roles):
    return load(data, Roles("y", formula=formula and parse(formula), **roles))


def matrix(blocks):
    parts = [block.rows for block in blocks]
    return sparse.vstack(
        [sparse.csr_array((p.values, p.columns, p.starts.astype(int)), p.shape) for p in parts]
    ).toarray()


@pytest.fixture
def in_batches(monkeypatch):
    def stream(frame, rows):
        monkeypatch.setattr(frames, "batch_rows", lambda _: rows)  # or small batches would be joined
        yield from frame.iter_slices(rows)

    return stream


def vectoriser(**settings):
    return TfidfVectorizer(**{"sublinear_tf": True, "min_df": 2, "token_pattern": r"[^\W_]+"} | settings)


@pytest.mark.parametrize(("ngrams", "least"), [(1, 2), (2, 1), (3, 3)])
def test_features_are_those_of_scikit_learn(ngrams, least, monkeypatch):
    monkeypatch.setattr(tokens, "_CHUNK", 5000)
    old, new, peer = reviews(), reviews(50, 1, 900), vectoriser(ngram_range=(1, ngrams), min_df=least)
    dataset = loaded(old, f"y ~ text(body, ngrams={ngrams}, min_rows={least})")
    np.testing.assert_allclose(matrix(dataset.source.blocks()), peer.fit_transform(old["body"]).toarray(), atol=1e-14)
    assert dataset.encoding.names() == [f"body: {word}" for word in peer.get_feature_names_out()]
    blocks = [block for block, _ in encode(dataset.encoding, new, Roles())]
    np.testing.assert_allclose(matrix(blocks), peer.transform(new["body"]).toarray(), atol=1e-14)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Straße, STRASSE; ｓｔｒａｓｓｅ", ["strasse"]),
        ("ΟΔΟΣ οδος «Привет» ПРИВЕТ", ["οδοσ", "привет"]),
        ("caf\u00e9 cafe\u0301 cafe ﬁn", ["café", "cafe", "fin"]),
        ("İstanbul istanbul co\u00adop", ["istanbul", "coop"]),
        ("हिन्दी भाषा, مرحبا 한국어 말", ["हिन्दी", "भाषा", "مرحبا", "한국어", "말"]),
        ("我爱你。ok", ["我", "我爱", "爱", "爱你", "你", "ok"]),
        ("ดีมาก", ["ดี", "ดีม", "ม", "มา", "า", "าก", "ก"]),
        ("it's 3_a\0b 👍 " + "z" * 99, ["it", "s", "3", "a", "b", "z" * 64]),
        ("N/A", []),
    ],
)
def test_words_in_any_script(text, words):
    [chunk] = tokens.tokenise(pl.Series([text, None]), Column("body", "category"), 1)
    assert chunk.spell(np.arange(len(chunk.bags.hashes))) == words
    assert (tokens.hash_words(words) == chunk.bags.hashes).all()


def test_a_vocabulary_that_overflows_is_exact_in_any_order_and_split(monkeypatch, tmp_path, in_batches):
    monkeypatch.setattr(vocabulary, "_FEWEST_COUNTERS", 400)
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 1000)
    frame, formula = reviews(600, words=3000), "y ~ text(body, ngrams=2, max_words=80)"
    peer = vectoriser(ngram_range=(1, 2), min_df=1)
    counts = (peer.fit_transform(frame["body"]) > 0).sum(axis=0).A1
    expected = dict(zip(peer.get_feature_names_out(), counts, strict=True))
    expected = {word: count for word, count in expected.items() if count > counts.sum() / 401}
    assert len(counts) > 4000 and 20 < len(expected) < 80
    frame.sort("y").write_csv(tmp_path / "sorted.csv")
    for data in (frame, in_batches(frame, 17), in_batches(frame.sort("body"), 100), tmp_path / "sorted.csv"):
        [term] = loaded(data, formula).encoding.texts
        assert dict(zip(term.words, term.frequencies, strict=True)) == expected


def test_max_words_keeps_the_commonest():
    frame = pl.DataFrame({"body": ["d c b", "d c b a", "d a e"], "y": [1.0, 2, 3]})
    assert loaded(frame, "y ~ text(body, max_words=3)").encoding.names() == ["body: a", "body: b", "body: d"]


def test_a_fit_beside_other_terms_is_that_of_scikit_learn():
    frame = reviews().with_columns(pl.col("y") > 0, title=reviews(seed=1)["body"])
    model = polyak.fit(frame, formula="y ~ text(body) + x + text(title)", l2=1 / 400, tol=1e-12)
    X = sparse.hstack([frame[["x"]].to_numpy(), *(vectoriser().fit_transform(frame[c]) for c in ("body", "title"))])
    peer = LogisticRegression(tol=1e-10, max_iter=1000).fit(X, frame["y"])
    np.testing.assert_allclose(model.coef, peer.coef_[0], atol=1e-4)


def test_prose_is_text_by_default_and_only_its_words_are_shrunk(tmp_path):
    frame, new = reviews(), reviews(200, 1)
    model = polyak.fit(frame, target="y")
    coef = dict(zip(model.names, model.coef, strict=True))
    assert model.formula == "y ~ x + shop + text(body)"
    assert (max(model.names[3:], key=coef.get), min(model.names[3:], key=coef.get)) == ("body: good", "body: bad")
    residuals = frame["y"].to_numpy() - model.predict(frame)
    assert abs(residuals @ frame["x"].to_numpy()) < 0.05 and model.names[:3] == ["x", "shop=b", "shop=c"]
    assert np.std(new["y"].to_numpy() - model.predict(new)) < 0.6  # the words' effect has a deviation of 1
    np.testing.assert_allclose(polyak.fit(frame, formula=model.formula).coef, model.coef, atol=1e-9)
    np.testing.assert_allclose(polyak.fit(frame.sort("y"), target="y").coef, model.coef, atol=5e-3)
    model.save(tmp_path / "model")
    new.write_csv(tmp_path / "new.csv")
    np.testing.assert_allclose(polyak.load(tmp_path / "model").predict(tmp_path / "new.csv"), model.predict(new))


@pytest.mark.parametrize("loss", ["softmax", "poisson", "hinge", "quantile"])
def test_other_losses_find_the_telling_word(loss):
    frame = reviews(150, words=30)
    is_good = pl.col("body").str.contains("GOOD")
    y = is_good if loss == "hinge" else 2 * is_good + (pl.col("x") > 0)
    model = polyak.fit(frame.with_columns(y=y), formula="y ~ text(body)", loss=loss)
    assert model.converged and model.names[np.atleast_2d(model.coef)[-1].argmax()] == "body: good"


def test_gaps_and_unknown_words_have_no_effect(in_batches):
    frame = reviews().with_columns(body=pl.when(pl.int_range(400) >= 50).then("body"))
    model = polyak.fit(in_batches(frame, 40), formula="y ~ text(body)", l2=1e-3)
    assert model.encoding.texts[0].documents == 350
    for bodies in ([None, "", "unheard of"], [None]):
        np.testing.assert_allclose(model.predict(pl.DataFrame({"body": bodies})), model.intercept)


def test_what_is_taken_for_prose(tmp_path, capsys):
    frame, rng = reviews(), np.random.default_rng(0)
    a, b, c = (pl.Series(rng.choice(WORDS, 400)).str.to_titlecase() for _ in range(3))
    frame = frame.with_columns(
        shouted=pl.col("body").str.to_uppercase(),
        seldom=pl.when(pl.col("x") > 1).then("body").otherwise(pl.lit("fine")),
        chinese=pl.Series(["".join(map(chr, rng.integers(0x4E00, 0x4E40, 20))) for _ in range(400)]),
        answer="I neither agree nor disagree with statement " + pl.Series(rng.integers(30, size=400)).cast(pl.String),
        person=a + ", Mrs. " + b + " van der " + c,
        address="12 North " + a + " Street, " + b + " City, IL 62704",
        key=pl.Series([str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(400)]),
        link="https://example.org/a-long-story-about-" + a + "-and-" + b,
    )
    frame.write_csv(tmp_path / "all.csv")
    assert run(["columns", str(tmp_path / "all.csv"), "--target", "y", "--json"]) == 0
    found = {own["name"]: own.get("kind", own["use"]) for own in json.loads(capsys.readouterr().out)["columns"]}
    assert [name for name in found if found[name] == "text"] == ["body", "shouted", "seldom", "chinese"]
    assert [name for name in found if found[name] == "left out"] == ["person", "address", "key", "link"]
    assert found["answer"] == "category"


def test_the_user_has_the_last_word():
    frame = reviews()
    assert not loaded(frame, categorical=["body"]).encoding.texts
    assert not loaded(frame.cast({"body": pl.Categorical})).encoding.texts
    assert [term.call for term in loaded(frame, "y ~ . + text(body, 2)").encoding.texts] == ["text(body, 2)"]
    assert loaded(frame, hash_bits=8).encoding.texts


def test_prose_that_starts_late_or_is_repeated_is_found(monkeypatch):
    prose = reviews(1100)
    labels = prose.with_columns(body=pl.lit("fine"))
    monkeypatch.setattr(frames, "batch_rows", lambda _: 1100)
    late, early = loaded([labels, prose, prose, prose]), loaded(pl.concat([prose, prose, prose, labels]))
    assert late.encoding.texts == early.encoding.texts != []
    with pytest.raises(polyak.InputError, match=r"write text\(body\)"):
        loaded(iter([labels, prose]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ text(x)", "finds no text in 'x'"),
        ("y ~ text(log(x))", "takes a column"),
        ("y ~ text(body, ngrams=0)", "`ngrams` cannot be 0"),
        ("y ~ text(body, min_rows=999)", "no word that recurs"),
        ("y ~ text(body):x", "cannot be crossed"),
    ],
)
def test_refusals(formula, message):
    with pytest.raises(polyak.InputError, match=message):
        polyak.fit(reviews(30), formula=formula)


@pytest.mark.parametrize("damage", [{"frequencies": [1]}, {"documents": 0}, {"ngrams": 10**9}, {"column": "x"}])
def test_a_damaged_vocabulary_is_refused(damage):
    state = loaded(reviews(30), "y ~ x + text(body)").encoding.to_state()
    state["terms"][-1].update(damage)
    with pytest.raises(polyak.InputError, match="damaged"):
        restore_encoding(state)


def test_smooths_beside_more_words_than_a_hessian_could_hold(monkeypatch):
    monkeypatch.setattr(priors, "MATRIX_LIMIT", 100)
    old, new = (reviews(800, seed).with_columns(pl.col("y") + (3 * pl.col("x")).sin()) for seed in (0, 1))
    line, curve = (polyak.fit(old, target="y", smooth=smooth) for smooth in (False, True))
    assert curve.formula == "y ~ s(x) + re(shop) + text(body)"
    assert curve.score(new)["loss"] < 0.5 * line.score(new)["loss"]


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_a_separated_level_beside_many_words_stays_finite(loss, monkeypatch):
    monkeypatch.setattr(separation, "MATRIX_LIMIT", 100)
    frame = reviews().with_columns(y=pl.Series(np.random.default_rng(7).integers(2 + (loss == "softmax"), size=400)))
    assert not any("weak prior" in note for note in polyak.fit(frame, target="y", loss=loss).notes)
    is_rare = (pl.col("y") == 1) & (pl.col("x") > 1.5)
    model = polyak.fit(frame.with_columns(rare=is_rare), target="y", loss=loss)
    assert model.converged and 1 < np.max(model.coef[..., model.names.index("rare")]) < 10
    assert any("weak prior" in note for note in model.notes)


def test_many_classes_are_fitted_as_by_scikit_learn():
    """So many classes on sparse rows take the pass that keeps them side by side."""
    frame = reviews(words=40).with_columns(y=pl.col("y").rank().cast(int) // 45, w=pl.col("x").abs() + 0.5)
    model = polyak.fit(
        frame, formula="y ~ x + text(body)", loss="softmax", weights="w", l2=1 / frame["w"].sum(), tol=1e-12
    )
    X = sparse.hstack([frame[["x"]].to_numpy(), vectoriser().fit_transform(frame["body"])])
    peer = LogisticRegression(tol=1e-10, max_iter=1000).fit(X, frame["y"], frame["w"])
    np.testing.assert_allclose(model.predict(frame), peer.predict_proba(X), atol=1e-4)


def test_long_documents_come_in_batches_of_bounded_size(monkeypatch, tmp_path):
    frame = reviews().with_columns(pl.col("body") + " and so on" * 20)
    frame.write_parquet(tmp_path / "long.parquet")
    for module in (frames, columnar):
        monkeypatch.setattr(module, "BATCH_BYTES", 20_000)
    for data in (tmp_path / "long.parquet", list(frame.iter_slices(10))):
        sizes = [batch.frame.height for batch in read_batches(data)]
        assert sum(sizes) == 400 and max(sizes) <= 100
        assert loaded(data).encoding.texts == loaded(frame).encoding.texts


@pytest.mark.parametrize("coding", [(0, 1), (1, 2), (0, 1e-5)])
def test_a_separated_flag_beside_words_gets_the_usual_prior(coding):
    rng, flag = np.random.default_rng(0), np.arange(2000) < 8
    words = [" ".join(f"w{k}" for k in row) for row in rng.integers(0, 50, (2000, 4))]
    frame = pl.DataFrame({"y": rng.poisson(1, 2000) * ~flag, "f": np.where(flag, coding[1], coding[0]), "t": words})
    plain, worded = (polyak.fit(frame, formula=f, loss="poisson").coef[0] for f in ("y ~ f", "y ~ f + text(t)"))
    assert worded == pytest.approx(plain, rel=0.02)


def test_a_document_that_was_logged_twice_does_not_weaken_the_ridge():
    rng = np.random.default_rng(0)
    once = pl.DataFrame(
        {"body": [" ".join(rng.choice(WORDS[:2000], 30)) for _ in range(400)], "y": rng.normal(size=400)}
    )
    twice = pl.concat([once, once]).with_columns(time=rng.random(800))
    model = polyak.fit(twice, formula="y ~ time + text(body)")
    assert model.predict(twice).std() < 0.3  # the targets are noise, which a leak would have it learn by heart
