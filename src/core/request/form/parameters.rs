//! The parameters of a `Content-Type` or a `Content-Disposition`, read so strictly that all parsers agree on them.

/// No client sends more than a few.
const MAX_PARAMETERS: usize = 16;

/// Names and values as they were written, less a value's quotes. No name occurs twice.
pub struct Parameters<'h>(Vec<(&'h [u8], &'h [u8])>);

impl<'h> Parameters<'h> {
    /// Returns `None` unless `header` is `kind`, followed by well-formed parameters.
    pub fn read(header: &'h [u8], kind: &str) -> Option<Self> {
        let (start, mut rest) = header.trim_ascii().split_at_checked(kind.len())?;
        if !start.eq_ignore_ascii_case(kind.as_bytes()) {
            return None;
        }
        let mut parameters = Self(Vec::new());
        while !matches!(rest.trim_ascii(), b"" | b";") {
            let parameter = rest.trim_ascii_start().strip_prefix(b";")?.trim_ascii_start();
            let (name, after) = parameter.split_at(memchr::memchr(b'=', parameter)?);
            let is_token = name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.*".contains(byte));
            let is_repeated = parameters.0.iter().any(|(earlier, _)| earlier.eq_ignore_ascii_case(name));
            if !is_token || is_repeated || parameters.0.len() == MAX_PARAMETERS {
                return None;
            }
            let value;
            (value, rest) = split_value(after[1..].trim_ascii_start())?;
            parameters.0.push((name, value));
        }
        Some(parameters)
    }

    pub fn get(&self, name: &str) -> Option<&'h [u8]> {
        self.0.iter().find(|(found, _)| found.eq_ignore_ascii_case(name.as_bytes())).map(|&(_, value)| value)
    }

    /// Returns whether `name` has neither an escape nor a second form, such as the `name*=` of RFC 2231. Only some
    /// parsers decode those.
    pub fn is_unambiguous(&self, name: &str) -> bool {
        let is_extended = |found: &[u8]| {
            let stem = memchr::memchr(b'*', found).map(|star| &found[..star]);
            stem.is_some_and(|stem| stem.eq_ignore_ascii_case(name.as_bytes()))
        };
        !self.0.iter().any(|(found, _)| is_extended(found))
            && self.get(name).is_none_or(|value| !value.contains(&b'\\'))
    }
}

/// Returns the value at the start of `text`, and what follows it.
fn split_value(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let Some(quoted) = text.strip_prefix(b"\"") else {
        let (value, rest) = text.split_at(memchr::memchr(b';', text).unwrap_or(text.len()));
        return (!value.contains(&b'"')).then_some((value.trim_ascii_end(), rest));
    };
    let mut end = 0;
    while *quoted.get(end)? != b'"' {
        end += if quoted[end] == b'\\' { 2 } else { 1 };
    }
    let value = &quoted[..end];
    // A parser that knows no escapes would end the value early, and find more parameters after it.
    let hides_parameters = value.contains(&b'"') && value.contains(&b';');
    (!hides_parameters).then_some((value, &quoted[end + 1..]))
}
