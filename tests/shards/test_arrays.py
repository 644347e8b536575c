"""The declaration in `ARRAYS` must agree with the bytes that a sample is written as."""

import io
from dataclasses import fields

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from semdec.shards.arrays import ARRAYS, SampleDims, SampleFormat, locate_arrays, npy_sizes, problem_bytes, sample_bytes
from semdec.shards.index import INDEX
from semdec.shards.samples import FEATURE_DTYPE, FP32_FEATURE_DTYPE, Sample, ShardWriter, Text, decode_sample

LENGTHS = st.integers(1, 300)
FORMATS = st.builds(
    SampleFormat, a_width=LENGTHS, b_width=LENGTHS, float_dtype=st.sampled_from([FEATURE_DTYPE, FP32_FEATURE_DTYPE])
)


def test_every_array_of_a_sample_is_declared_in_the_order_of_a_tar():
    array_fields = [field.name for field in fields(Sample) if field.type in (np.ndarray, np.ndarray | None)]
    assert [spec.name for spec in ARRAYS] == sorted(array_fields)


@given(FORMATS, st.fixed_dictionaries(dict.fromkeys(["source", "spelling", "target", "y"], LENGTHS)), st.text())
def test_the_declaration_gives_a_samples_size_and_the_offset_of_each_array(fmt, lengths, problem):
    records = np.zeros(1, INDEX)
    for field, length in lengths.items():
        records[field] = length
    dims = SampleDims.from_index(records[0])
    rng = np.random.default_rng(0)
    arrays = {
        spec.name: rng.integers(100, size=spec.shape(fmt, dims)).astype(spec.dtype(fmt))
        for spec in ARRAYS
        if spec.is_stored(fmt)
    }
    sample = Sample(Text(problem, "", "solution"), **arrays)
    ShardWriter(file := io.BytesIO(), "0").add(sample)
    raw = file.getvalue()
    problem_size, answer_size = sample_bytes(fmt, dims, text_bytes=len(sample.text_json()))
    assert problem_size + answer_size == len(raw)
    assert problem_bytes(npy_sizes(fmt, records)) == problem_size == raw.index(b"0-0000000.target.npy")

    buffer = np.frombuffer(raw, np.uint8)
    starts, ends = np.array([0]), np.array([len(raw)])
    (offsets,), (sizes_match,) = locate_arrays(buffer, starts, ends, npy_sizes(fmt, records))
    assert sizes_match
    decoded = decode_sample(raw)
    for name, array in arrays.items():
        assert raw[offsets[name] :].startswith(array.tobytes())
        np.testing.assert_array_equal(getattr(decoded, name), array, strict=True)

    records["target"] += 1
    _, (sizes_match,) = locate_arrays(buffer, starts, ends, npy_sizes(fmt, records))
    assert not sizes_match
