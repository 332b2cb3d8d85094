//! Text as people save it, and the way back to the very same bytes.

#[derive(Clone, Copy)]
pub struct Encoding {
    units: Units,
    marked: bool,
}

#[derive(Clone, Copy)]
enum Units {
    Utf8,
    Utf16 {
        big: bool,
    },
    /// Any code page: names are ASCII in all of them, and the other bytes come back as they were.
    Bytes,
}

const MARK: &str = "\u{feff}";

impl Encoding {
    pub fn decode(bytes: &[u8]) -> Result<(Self, String), &'static str> {
        let units = match bytes {
            [0xFF, 0xFE, ..] | [1..=0x7F, 0, ..] => Units::Utf16 { big: false },
            [0xFE, 0xFF, ..] | [0, 1..=0x7F, ..] => Units::Utf16 { big: true },
            _ if str::from_utf8(bytes).is_ok() => Units::Utf8,
            _ => Units::Bytes,
        };
        let text = match units {
            Units::Utf8 => Some(String::from_utf8_lossy(bytes).into_owned()),
            Units::Bytes => Some(bytes.iter().copied().map(char::from).collect()),
            Units::Utf16 { big } => {
                let (pairs, odd) = bytes.as_chunks();
                let unit = if big { u16::from_be_bytes } else { u16::from_le_bytes };
                let units: Vec<_> = pairs.iter().copied().map(unit).collect();
                String::from_utf16(&units).ok().filter(|_| odd.is_empty())
            }
        };
        let text = text.filter(|text| !text.contains('\0')).ok_or("it is not text; save it as UTF-8")?;
        Ok(match text.strip_prefix(MARK) {
            Some(rest) => (Self { units, marked: true }, rest.to_owned()),
            None => (Self { units, marked: false }, text),
        })
    }

    pub fn encode(self, text: &str) -> Vec<u8> {
        let text = [if self.marked { MARK } else { "" }, text].concat();
        match self.units {
            Units::Utf8 => text.into_bytes(),
            Units::Bytes => text.chars().map(|c| c as u8).collect(),
            Units::Utf16 { big: true } => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            Units::Utf16 { big: false } => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        }
    }
}
