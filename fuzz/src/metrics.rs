//! Any text can be read as a scrape, and as a label's value or a comment it hides no sample and adds none.

use fastrand::Rng;

use tokenweir::unstable::wire::exposition::samples;

pub fn check(text: &str, rng: &mut Rng) {
    let name = text.split(['{', ' ']).next().unwrap_or_default();
    for sample in samples(text, name) {
        assert!(sample.label("size").is_none_or(|size| text.contains(&format!("size=\"{size}"))));
    }
    let escaped = text.replace('\\', "\\\\").replace('\n', "\\n").replace('"', "\\\"");
    let size = rng.u16(..).to_string();
    let value = f64::from(rng.u32(..)) / 8.0;
    let mut labels = [format!("model=\"{escaped}\""), format!("size=\"{size}\""), "hash_size=\"1\"".into()];
    rng.shuffle(&mut labels);
    let labels = labels.join(",");
    let time = if rng.bool() { " 1700" } else { "" };
    let scrape = format!("# HELP a:b {escaped}\na:b_total{{{labels}}} 7\na:b{{{labels}}} {value:e}{time}\n");
    let found = Vec::from_iter(samples(&scrape, "a:b").map(|sample| (sample.label("size"), sample.value)));
    assert_eq!(found, [(Some(&*size), value)]);
}
