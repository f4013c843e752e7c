//! PTX, cubins, fatbins and IREE's containers.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(image) = cuda_hal::image::Image::parse(bytes) {
        let image = image.rewritten();
        assert!(image.architectures().next().is_some());
        assert!(image.kernels().all(|kernel| !kernel.name.is_empty()));
    }
});
