//! Numbers as messages and reports write them.

pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// Formats a number with its noun, which is given in the singular.
pub fn plural(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// Formats a share. It never rounds to all or to none.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 1e-9 && percent < 0.1 => "<0.1%".into(),
        percent if percent > 99.9 && percent < 100.0 - 1e-9 => ">99.9%".into(),
        percent => format!("{}%", format!("{percent:.1}").trim_end_matches(".0")),
    }
}

/// Formats a number to three significant digits, or as a whole number.
pub fn rounded(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size if !(1e-4..1e9).contains(&size) => format!("{value:.2e}"),
        size => format!("{value:.*}", (2.0 - size.log10().floor()).max(0.0) as usize),
    }
}
