//! Secrets, to which the file only refers.

use super::Outside;
use super::hints::may_be_secret;

pub fn secret(reference: &str, outside: &Outside) -> Result<String, String> {
    let text = match reference.split_once(':') {
        // A template may have put the secret itself in the name's place.
        Some(("env", name)) => (outside.variable)(name).ok_or_else(|| match may_be_secret(name) {
            true => "the variable that it names is not set; write its name after env:, not its value".into(),
            false => format!("the variable {name} is not set"),
        })?,
        Some(("file", path)) => {
            (outside.file)(&outside.folder.join(path)).map_err(|why| match may_be_secret(path) {
                true => {
                    "the file that it names cannot be read; write its path after file:, not what it holds"
                        .into()
                }
                false => why,
            })?
        }
        _ => return Err("a secret does not belong in this file: write \"env:NAME\" or \"file:PATH\"".into()),
    };
    Some(text.trim().to_owned()).filter(|text| !text.is_empty()).ok_or(format!("{reference} is empty"))
}

/// The hash of a secret that callers present in a header.
pub fn presented(reference: &str, outside: &Outside) -> Result<blake3::Hash, String> {
    let secret = secret(reference, outside)?;
    match secret.contains(char::is_control) {
        true => {
            Err(format!("{reference} has several lines, or control characters; give each secret its own"))
        }
        false => Ok(blake3::hash(secret.as_bytes())),
    }
}
