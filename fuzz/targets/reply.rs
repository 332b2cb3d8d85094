#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    tokenweir_fuzz::reply(input);
});
