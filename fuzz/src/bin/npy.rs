//! NumPy's arrays. Their reader is part of the `hal` program, which has no library.
#![no_main]

#[allow(dead_code)]
#[path = "../../../crates/hal-cli/src/array/mod.rs"]
mod array;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = bytes;
    while let Ok(array) = array::npy::take(&mut file) {
        assert_eq!(array.bytes.len(), array.ty.element.byte_len(&array.ty.shape).unwrap());
        array::text::write(&mut std::io::sink(), &array.ty, [Ok(array.bytes)], 16).unwrap();
    }
});
