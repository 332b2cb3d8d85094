//! Amounts of money as whole numbers of a small unit, so that no product or sum is ever rounded.

use std::fmt;
use std::str::FromStr;

/// The most digits of a price on each side of its point.
const PRICE_DIGITS: usize = 9;
/// A price is for a million tokens, so a cost has six more decimals.
const COST_DECIMALS: usize = PRICE_DIGITS + 6;

/// The price of a million tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Price(u64);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost(u128);

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a price like 0.25, with at most {PRICE_DIGITS} digits on each side of the point")]
pub struct NotAPrice(String);

impl Price {
    pub fn of(self, tokens: u64) -> Cost {
        Cost(u128::from(self.0) * u128::from(tokens))
    }
}

impl Cost {
    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl FromStr for Price {
    type Err = NotAPrice;

    fn from_str(text: &str) -> Result<Self, NotAPrice> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let fits = |part: &str| part.len() <= PRICE_DIGITS && part.bytes().all(|byte| byte.is_ascii_digit());
        match format!("{whole}{fraction:0<PRICE_DIGITS$}").parse() {
            Ok(units) if fits(whole) && fits(fraction) && whole.len() + fraction.len() > 0 => Ok(Self(units)),
            _ => Err(NotAPrice(text.to_owned())),
        }
    }
}

/// It has every digit, and at least two decimals.
impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = 10_u128.pow(COST_DECIMALS as u32);
        let fraction = format!("{:0COST_DECIMALS$}", self.0 % unit);
        write!(f, "{}.{:0<2}", self.0 / unit, fraction.trim_end_matches('0'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cost(price: &str, tokens: u64) -> Cost {
        price.parse::<Price>().unwrap().of(tokens)
    }

    #[test]
    fn costs_keep_every_digit() {
        assert_eq!(cost("0.1", 1_000_000).plus(cost(".2", 1_000_000)).to_string(), "0.30");
        assert_eq!(cost("0.000000001", 1).to_string(), "0.000000000000001");
        assert_eq!(cost("0", 7).to_string(), "0.00");
        assert_eq!(
            cost("999999999.999999999", 1_000_000_000_001).to_string(),
            "1000000000000999.998999999999999"
        );
    }

    #[test]
    fn only_plain_decimals_are_prices() {
        for text in ["", ".", "-1", "+1", "1e3", "$1", "1.2.3", "0.0000000001", "1000000000", "NaN", "１"] {
            assert!(text.parse::<Price>().is_err(), "{text}");
        }
    }
}
