#![no_main]

use blobmath_tests::calls;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    calls::check(&blobmath::Device::cpu(), bytes);
});
