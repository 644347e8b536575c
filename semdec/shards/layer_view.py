"""A model may read only some of the layers that a shard set stores. It then sees the set through a `LayerView`."""

from dataclasses import dataclass, field, replace

from semdec.errors import SemdecError
from semdec.settings.layers import ALL_LAYERS, layer_choice, layer_numbers
from semdec.shards.manifest import EncoderInfo, Manifest, StoredLayers


@dataclass(frozen=True)
class LayerView(Manifest):
    """A manifest whose `encoder` is described as if the build had stored only some of its layers. It is never saved."""

    all_layers: EncoderInfo = field(kw_only=True)

    @property
    def stored_encoder(self) -> EncoderInfo:
        return self.all_layers


def view_layers(manifest: Manifest, wanted: list[int | None]) -> Manifest:
    """Return the set with only these of its `b_layers`. If it lacks any, it is returned whole, and is incompatible."""
    encoder = manifest.encoder
    if not encoder.layers or wanted == encoder.b_layers or not set(wanted) <= set(encoder.b_layers):
        return manifest
    b = replace(encoder.shape.b, width=encoder.shape.b.width // len(encoder.b_layers) * len(wanted))
    narrowed = replace(encoder, shape=replace(encoder.shape, b=b), layer=wanted[0], layers=None)
    if len(wanted) > 1:
        depth = encoder.layers.depth
        numbers = [depth if layer is None else layer for layer in wanted]
        narrowed = replace(narrowed, layer=None, layers=StoredLayers(numbers, depth))
    return replace(LayerView(**vars(manifest), all_layers=encoder), encoder=narrowed)


def channel_ranges(manifest: Manifest) -> tuple[tuple[int, int], ...]:
    """Return the start and the width of each range of the stored Data B that this view of a set has."""
    stored = manifest.stored_encoder
    if manifest.encoder.b_layers == stored.b_layers:
        return ((0, stored.shape.b.width),)
    width = stored.shape.b.width // len(stored.b_layers)
    return tuple((stored.b_layers.index(layer) * width, width) for layer in manifest.encoder.b_layers)


def choose_stored_layers(encoder: EncoderInfo, choice: int | str | None) -> list[int | None]:
    """Return those of a set's `b_layers` that `--model.layers` names."""
    stored = encoder.b_layers
    if choice is None:
        return stored[-1:]
    if choice == ALL_LAYERS:
        return stored
    if encoder.layers:
        depth = encoder.layers.depth
        wanted = [None if number == depth else number for number in layer_numbers(choice, depth, "--model.layers")]
    else:
        wanted = [None if choice == -1 else choice] if isinstance(choice, int) else []
    if not wanted or not set(wanted) <= set(stored):
        raise SemdecError(
            f"--model.layers is {choice}, and the shard set stores only {describe_layers(encoder)}.",
            f"Pass --model.layers all, or build a set with --layer {choice}.",
        )
    return wanted


def resolved_layer_choice(manifest: Manifest) -> int | str | None:
    """Return the one spelling of `--model.layers` that a run records for this view of a set."""
    encoder = manifest.encoder
    if encoder.b_layers == manifest.stored_encoder.b_layers[-1:]:
        return None
    return layer_choice(encoder.layers.numbers) if encoder.layers else encoder.layer


def describe_layers(encoder: EncoderInfo) -> str:
    if encoder.layers:
        return f"layers {layer_choice(encoder.layers.numbers)}"
    return "the last layer" if encoder.layer is None else f"layer {encoder.layer}"
