"""From a few-shot config to a model, its training phases and its evaluation."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from srwm_smt.data import arrays, backbones, episodes, frames
from srwm_smt.data.class_sources import ClassSource
from srwm_smt.data.episodes import Episodes
from srwm_smt.data.given_examples import GivenExamples
from srwm_smt.data.image_sets import SPLITS, ImageSet
from srwm_smt.errors import InputError, check_ids, check_vectors
from srwm_smt.fewshot import backbone, evaluation, objectives, showcase
from srwm_smt.fewshot.augment import add_noise, flip_signs, standardize, warp
from srwm_smt.fewshot.model import Classifier, label_count
from srwm_smt.fewshot.settings import GIVEN, data_sections, phase_names
from srwm_smt.nn.vision import Training
from srwm_smt.ops import sharding
from srwm_smt.ops.verification import verify_kernels
from srwm_smt.run_folder import CLASSES_FILE
from srwm_smt.training import mesh, optimizers, parameters, programs
from srwm_smt.training.experiment import Experiment
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import STATISTICS, Phase

_IMAGES_AT_ONCE = 192


def _vision(params: Params) -> Params:
    return {name: array for name, array in params.items() if name.startswith("vision/")}


def _gather_own(tables: Sequence[Any], drawn: Episodes) -> Episodes:
    """Every host draws all item numbers, and looks up only its own."""
    return episodes.gather(tables, mesh.own_shard(drawn))


class FewShotExperiment(Experiment):
    """Up to three phases: the vision net alone, short episodes, and full episodes.

    Data is read on first use, so that a run classifies new images without it.

    Attributes:
        sources: the one or two data sets that it trains on.
        names: theirs in the metrics.
    """

    @staticmethod
    def point_at(config: ConfigDict, data: Any) -> Any:
        if frames.is_frame(data):
            config.data.path = str(frames.kept(data))
            return None
        config.data.name = GivenExamples.NAME
        return data

    @staticmethod
    def take_data(config: ConfigDict, data: Any, began: Mapping[str, Any]) -> GivenExamples:
        given = GivenExamples(data, config.images.size, config.images.channels)
        if not began:
            given.check_labels_differ()
        if given.features:
            config.vision.update(name="none", features=config.vision.features or given.features)
        return given

    def __init__(
        self,
        config: ConfigDict,
        data_dir: Path,
        data: Any = None,
        kept: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(config, lambda: Classifier(config))
        self._data_dir, self._data, model = data_dir, data, self.model(self.initial_params)
        self.kept = {name: x for name, x in (kept or {}).items() if name == CLASSES_FILE}
        self.sources = [ClassSource(**section) for section in data_sections(config)]
        names = [source.short_name for source in self.sources]
        self.names = names if len(set(names)) == len(names) else [names[0], f"{names[1]}2"]
        self._statistics = parameters.statistics(model).keys()
        self._feature_count = model.vision.features
        self._is_delayed = config.protocol == "delayed"
        self._cached_features: dict[str, tuple[bytes, list[np.ndarray]]] = {}
        self._synchronous = functools.partial(
            episodes.synchronous,
            ways=config.episode.ways,
            tasks=config.episode.tasks,
            share_labels=config.episode.incremental == "domain",
        )
        self._held_out = functools.cache(self._draw_held_out)
        # A synchronous query is in the same segment as its support set.
        episode = config.episode
        segment = episode.tasks * episode.ways * episode.shots + (not self._is_delayed)
        self._scores = mesh.mapped(lambda p, x: evaluation.scores(self.model(p), x, segment))
        self._features = mesh.mapped(
            lambda params, batch: self.model(params).features(self._scaled(*batch))
        )
        self._inspect = jax.jit(lambda params, x: showcase.inspect(self.model(params), x))

    @functools.cached_property
    def sets(self) -> dict[str, list[ImageSet]]:
        """The data sets of each split, with no held-out class that these weights trained on."""
        found = [self._read(source) for source in self.sources]
        sets = {split: [x[split] for x in found] for split in SPLITS}
        if (test := ClassSource(**self.config.test_data)).title:
            sets["test"] = [self._read(test, tests_only=True)["test"]]
        elif all(source.is_published for source in self.sources):
            return sets
        trained = set(json.loads(self.kept.get(CLASSES_FILE, "[]")))
        trained.update(*(x.marks() for x in sets["train"]))
        self.kept = {CLASSES_FILE: json.dumps(sorted(trained))}
        ways = self.config.episode.ways * self.config.episode.tasks
        for split in ("valid", "test"):
            sets[split] = [x.unseen(trained, ways) for x in sets[split]]
            trained.update(*(x.marks() for x in sets[split]))
        return sets

    def _read(self, source: ClassSource, tests_only: bool = False) -> dict[str, ImageSet]:
        """Its splits, each large enough for the episodes."""
        episode, vision = self.config.episode, self.config.vision
        ways = episode.ways * episode.tasks
        embed = functools.partial(backbones.cached_features, vision.backbone, backbone.features)
        sets = source.sets(
            self._data_dir,
            self._data,
            size=self.config.images.size,
            channels=self.config.images.channels,
            features=vision.features if vision.name in GIVEN else 0,
            ways=ways,
            embed=embed if vision.name == "dinov2" else None,
            tests_only=tests_only,
        )
        for split, images in sets.items():
            asked = -(-episode.queries // ways) if split == "train" else 1
            each = max(episode.shots, 2) if self._is_delayed else episode.shots + asked
            episodes.check_enough(images, ways, each)
        return sets

    def _scaled(self, images: jax.Array, sources: jax.Array) -> jax.Array:
        """uint8 images [..., S, S, C], from the data sets `sources` [...] → the net's input."""
        if self.config.vision.name in GIVEN:
            return images  # Which are features already.
        images = images.astype(jnp.float32) / 255
        if self.config.images.standardize:
            return standardize(images, sources, self.names)
        return images

    def starting_params(self, read: Callable[[str, Params], Params]) -> Params:
        if source := self.config.vision.init_from:
            return self.initial_params | read(source, _vision(self.initial_params))
        if self.config.vision.name not in GIVEN or self.config.init_from:
            return super().starting_params(read)
        rows = (x.pixels[r.start : r.stop] for x in self.sets["train"] for r in x.classes.values())
        moments = zip(("vision/mean", "vision/deviation"), arrays.moments(*rows), strict=True)
        return self.initial_params | {name: jnp.asarray(x, jnp.float32) for name, x in moments}

    def step_inputs(self, *inputs: Any) -> tuple[Any, ...]:
        if len(inputs) != 2:
            raise InputError("This run's `step` takes features and labels, and state= by name.")
        features, labels = map(np.asarray, inputs)
        check_vectors("What `model.features` gives", features, (self._feature_count,))
        check_vectors("A label", labels, ())
        check_ids("A label", labels, label_count(self.config))
        return features.astype(np.float32), labels

    def check_data(self) -> None:
        self._held_out("valid")

    def check_kernels(self) -> None:
        batch = self._with_blank_features(self._draw(np.random.default_rng(0), 2, "train"))
        verify_kernels(
            lambda p, x: self._core_loss(self.model(p), x, None), self.initial_params, batch
        )

    def _with_blank_features(self, drawn: Episodes) -> Episodes:
        shape = (*drawn.inputs.shape, self._feature_count)
        return drawn._replace(inputs=np.zeros(shape, np.float32))

    def size_fields(self, section: str = "") -> list[str]:
        model = ["model.width", "core.ff_width", "core.layers", "vision.channels", "images.size"]
        own = [f"{section}.batch_size", "episode.ways", "episode.shots", "episode.queries"]
        return [*own, *model] if section else model

    def programs(self) -> Iterator[programs.Program]:
        fields, images = self.size_fields("eval"), self.sets["valid"][0][np.arange(1)]
        params = mesh.laid_out(self.initial_params, split=False)
        batch = mesh.batch_shapes((images, np.full(1, 0)), mesh.rounded_up(_IMAGES_AT_ONCE))
        yield programs.trace("The vision net", self.size_fields(), self._features, params, batch)
        first = self._with_blank_features(Episodes(*(x[:1] for x in self._held_out("valid"))))
        batch = mesh.batch_shapes(first, mesh.rounded_up(self.config.eval.batch_size))
        yield programs.trace("The evaluation", fields, self._scores, params, batch)
        params = mesh.shapes_on_one_device(params)
        yield programs.trace("The report's episode", fields[1:], self._inspect, params, first)

    def phases(self) -> list[Phase]:
        episodic = dict.fromkeys(("curriculum", "train"), self._episode_phase)
        build = {"pretrain": self._pretrain_phase, **episodic}
        return [build[name](name) for name in self.config.phases or phase_names(self.config)]

    def _optimizer(self, name: str) -> Callable[..., Any]:
        chosen = optimizers.OPTIMIZERS[self.config[name].optimizer]
        return functools.partial(chosen, b2=0.995, eps=1e-9)

    def _pretrain_phase(self, name: str) -> Phase:
        return self.configured_phase(
            name,
            self._optimizer(name),
            tables=lambda params: (self.sets["train"],),
            draw=lambda rng, size, sets: _gather_own(sets, episodes.pairs(rng, size, sets)),
            loss=self._pretrain_loss,
            trains=lambda name: name.startswith("vision/") and name not in self._statistics,
            criterion=None,  # The core is untrained, so accuracy cannot select a step.
        )

    def _episode_phase(self, name: str) -> Phase:
        is_frozen = self.config.vision.frozen
        fixed = _vision(self.initial_params) if is_frozen else self._statistics

        def example(params: Params) -> Episodes:
            return self._with_blank_features(self._draw(np.random.default_rng(0), 1, name))

        return self.configured_phase(
            name,
            self._optimizer(name),
            tables=lambda p: (self.features(p, "train") if is_frozen else self.sets["train"],),
            draw=lambda rng, size, tables: _gather_own(tables, self._draw(rng, size, name)),
            example=example if is_frozen else None,  # Whose `tables` take long.
            loss=self._train_loss,
            trains=lambda name: name not in fixed,
            # Not the loss, which rises with overconfidence while the accuracy still improves.
            criterion=lambda metrics: 1 - metrics["accuracy"],
        )

    def _draw(self, rng: np.random.Generator, batch_size: int, phase: str) -> Episodes:
        episode, sets = self.config.episode, self.sets["train"]
        shots, most_trimmed = episode.shots, episode.trim
        if "shots" in self.config[phase]:
            shots, most_trimmed = min(self.config[phase].shots, shots), 0
        if not self._is_delayed:
            return self._synchronous(rng, batch_size, sets[0], shots=shots, queries=episode.queries)
        # Streams go to micro-batches round-robin, so each of those can be one group.
        groups = self.config[phase].accumulate if episode.trim_together else batch_size
        order = rng.permuted(np.tile(np.arange(len(sets)), (groups, 1)), axis=1)
        trim = rng.integers(most_trimmed + 1, size=order.shape)
        group = np.arange(batch_size) % groups
        return episodes.delayed(rng, sets, episode.ways, shots, order[group], trim[group])

    def _pretrain_loss(self, params: Params, batch: Episodes, key: jax.Array) -> Any:
        model, section = self.model(params), self.config.pretrain
        warp_key, dropout_key = jax.random.split(key)
        batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        mirror = jnp.array([source.mirror for source in self.sources])
        images = self._scaled(batch.inputs, batch.sources)
        images = warp(images, warp_key, section.warp, mirror[batch.sources])
        features = model.features(images, Training(dropout_key, batch.real, sharding.total))
        loss, metrics = objectives.contrastive_loss(features, batch.targets, section.temperature)
        metrics["offset"] = objectives.offset_loss(features, batch.sources, len(mirror))
        loss += section.offset_weight * metrics["offset"]
        return loss, metrics | {STATISTICS: parameters.statistics(model)}

    def _train_loss(self, params: Params, batch: Episodes, key: jax.Array) -> Any:
        model, features, updates = self.model(params), batch.inputs, {}
        vision_key, core_key, noise_key = jax.random.split(key, 3)
        if not self.config.vision.frozen:
            images = self._scaled(batch.inputs, batch.sources)
            features = model.features(
                images, Training(vision_key, batch.real.ravel(), sharding.total)
            )
            updates = {STATISTICS: parameters.statistics(model)}
        if self.config.train.feature_flips:
            features = flip_signs(features, jax.random.fold_in(noise_key, 1))
        if deviation := self.config.train.feature_noise:
            features = add_noise(features, noise_key, deviation)
        loss, metrics = self._core_loss(model, batch._replace(inputs=features), core_key)
        return loss, metrics | updates

    def _core_loss(self, model: Classifier, batch: Episodes, key: jax.Array | None) -> Any:
        queries = 0 if self._is_delayed else self.config.episode.queries
        return objectives.episode_loss(
            model, batch, key, queries=queries, recall_weight=self.config.train.recall_weight
        )

    def features_of(self, params: Params, images: Any, source: int) -> np.ndarray:
        """[N, F] of an `ImageSet` or of uint8 images [N, S, S, C], from the data set `source`."""

        def batch(items: np.ndarray) -> Any:
            own = mesh.own_shard(items)
            shard = images[own], np.full(len(own), source)
            return self._features(params, mesh.shard_batch(shard))

        return mesh.in_batches(batch, len(images), _IMAGES_AT_ONCE)

    def features(self, params: Params, split: str) -> list[np.ndarray]:
        """The features [items, F] of each data set, kept until the vision net changes."""
        arrays = (np.asarray(x).tobytes() for _, x in sorted(_vision(params).items()))
        identity = hashlib.sha256(b"".join(arrays)).digest()
        if split not in self._cached_features or self._cached_features[split][0] != identity:
            tables = [self.features_of(params, x, i) for i, x in enumerate(self.sets[split])]
            self._cached_features[split] = identity, tables
        return self._cached_features[split][1]

    def _draw_held_out(self, split: str) -> Episodes:
        """The same episodes for every seed. Streams come in both orders, in turn."""
        rng, sets = np.random.default_rng(SPLITS.index(split)), self.sets[split]
        count, episode = self.config.eval[f"{split}_episodes"], self.config.episode
        if not self._is_delayed:
            in_order = split == "test" and self.config.test_data.in_order
            options = {"shots": episode.shots, "queries": 1, "in_order": in_order}
            return self._synchronous(rng, count, sets[0], **options)
        order = (np.arange(count * len(sets))[:, None] + np.arange(len(sets))) % len(sets)
        return episodes.delayed(rng, sets, episode.ways, episode.shots, order, np.zeros_like(order))

    def _score(self, params: Params, split: str, drawn: Episodes) -> evaluation.Scores:
        # Outside training an image's features depend on no other image, so each is seen once.
        tables = self.features(params, split)

        def batch(rows: np.ndarray) -> Any:
            shard = _gather_own(tables, Episodes(*(x[rows] for x in drawn)))
            return self._scores(params, mesh.shard_batch(shard))

        return mesh.in_batches(batch, len(drawn.inputs), self.config.eval.batch_size)

    def evaluate(self, params: Params, split: str) -> dict[str, Any]:
        score, drawn = functools.partial(self._score, params, split), self._held_out(split)
        if not self._is_delayed:
            found, tasks = score(drawn), self.config.episode.tasks
            metrics = evaluation.overall(found, drawn)
            if tasks > 1:
                metrics |= evaluation.by_task(found, drawn, self.sets[split][0].starts, tasks)
            return metrics
        return evaluation.delayed(score, drawn, self.names, np.random.default_rng(0))

    def report_files(self, params: Params, test_metrics: dict[str, Any]) -> dict[str, Any]:
        """The test curves, and the first test episode with its answers and gates."""
        first = Episodes(*(x[:1] for x in self._held_out("test")))
        pictures = episodes.gather(self.sets["test"], first).inputs[0]
        first = episodes.gather(self.features(params, "test"), first)
        pictures = first.inputs[0] if self.config.vision.name in GIVEN else pictures
        answers = self._inspect(mesh.on_one_device(params), first)
        episode = showcase.describe(first, pictures, *answers)
        curves = {name: x for name, x in test_metrics.items() if isinstance(x, list)}
        return {"analysis.json": {"curves": curves, "episode": episode}}
