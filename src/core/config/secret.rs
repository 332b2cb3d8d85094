//! Resolves the references (`env:NAME`, `file:PATH`) by which the file names secrets.

use super::Outside;
use super::hints::may_be_secret;

/// The reason why a reference gives no secret. A template may have put the secret itself in the place of the
/// variable's name or the file's path, so no message repeats one that looks like a secret.
#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("a secret does not belong in this file: write \"env:NAME\" or \"file:PATH\"")]
    NotAReference,
    #[error("the variable {0} is not set")]
    UnsetVariable(String),
    #[error("the variable that it names is not set; write its name after env:, not its value")]
    UnsetRedactedVariable,
    /// It holds the message of [`Outside::file`].
    #[error("{0}")]
    UnreadableFile(String),
    #[error("the file that it names cannot be read; write its path after file:, not what it holds")]
    UnreadableRedactedFile,
    #[error("{0} is empty")]
    Empty(String),
    #[error("{0} has several lines, or control characters; give each secret its own")]
    ControlCharacters(String),
}

/// Returns the secret that `reference` names, without the white space around it.
pub fn read_secret(reference: &str, outside: &Outside) -> Result<String, SecretError> {
    let text = match reference.split_once(':') {
        Some(("env", name)) => match (outside.variable)(name) {
            Some(text) => text,
            None if may_be_secret(name) => return Err(SecretError::UnsetRedactedVariable),
            None => return Err(SecretError::UnsetVariable(name.into())),
        },
        Some(("file", path)) => match (outside.file)(&outside.folder.join(path)) {
            Ok(text) => text,
            Err(_) if may_be_secret(path) => return Err(SecretError::UnreadableRedactedFile),
            Err(why) => return Err(SecretError::UnreadableFile(why)),
        },
        _ => return Err(SecretError::NotAReference),
    };
    match text.trim() {
        "" => Err(SecretError::Empty(reference.into())),
        secret => Ok(secret.to_owned()),
    }
}

/// Returns the hash of a secret that callers present in a header.
pub fn hash_secret(reference: &str, outside: &Outside) -> Result<blake3::Hash, SecretError> {
    let secret = read_secret(reference, outside)?;
    if secret.contains(char::is_control) {
        return Err(SecretError::ControlCharacters(reference.into()));
    }
    Ok(blake3::hash(secret.as_bytes()))
}
