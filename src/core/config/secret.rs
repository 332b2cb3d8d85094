//! Resolves the references (`env:NAME`, `file:PATH`) by which the file names secrets.

use std::fmt;

use sha2::{Digest, Sha256};

use super::Outside;
use super::hints::may_be_secret;

/// The SHA-256 of a secret that callers present. Only hashes are kept and compared, so timing reveals no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SecretHash([u8; 32]);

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
    #[error("a hash is sha256: and 64 hexadecimal digits, as `tokenweir key hash` prints it")]
    MalformedHash,
    #[error("if this is a hash, begin it with sha256:; a secret does not belong in this file")]
    SecretOrBareHash,
    #[error("this is the hash of an empty secret; make it again with `tokenweir key hash`")]
    HashOfNothing,
}

impl SecretHash {
    pub const PREFIX: &str = "sha256:";

    pub fn of(secret: &[u8]) -> Self {
        Self(Sha256::digest(secret).into())
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Reads a hash, or a reference to a secret or to a hash.
    pub(super) fn read(entry: &str, outside: &Outside) -> Result<Self, SecretError> {
        let digits = entry.rsplit(':').next().unwrap_or_default();
        let looks_like_hash = hex::decode_to_slice(digits, &mut [0; 32]).is_ok();
        if looks_like_hash && !["env:", "file:", Self::PREFIX].iter().any(|it| entry.starts_with(it)) {
            return Err(SecretError::SecretOrBareHash);
        }
        let text =
            if entry.starts_with(Self::PREFIX) { entry.to_owned() } else { read_line(entry, outside)? };
        let Some(digits) = text.strip_prefix(Self::PREFIX) else { return Ok(Self::of(text.as_bytes())) };
        let mut hash = Self([0; 32]);
        hex::decode_to_slice(digits, &mut hash.0).map_err(|_| SecretError::MalformedHash)?;
        // A script with an unset variable makes these, and an empty header would match the first.
        if hash == Self::of(b"") || hash == Self::of(b"\n") {
            return Err(SecretError::HashOfNothing);
        }
        Ok(hash)
    }
}

impl fmt::Display for SecretHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Self::PREFIX, hex::encode(self.0))
    }
}

/// Returns the secret that `reference` names, without the white space around it.
pub fn read_secret(reference: &str, outside: &Outside) -> Result<String, SecretError> {
    use SecretError::{Empty, UnreadableFile, UnreadableRedactedFile, UnsetRedactedVariable, UnsetVariable};
    match (resolve(reference, outside), outside.on_absent_secret) {
        (
            Err(
                error @ (UnsetVariable(_)
                | UnreadableFile(_)
                | Empty(_)
                | UnsetRedactedVariable
                | UnreadableRedactedFile),
            ),
            Some(report),
        ) => {
            let is_redacted = matches!(error, UnsetRedactedVariable | UnreadableRedactedFile);
            report(if is_redacted { "one whose name looks like a secret itself" } else { reference });
            // Two keys with one reference would share a secret, and still do with this.
            Ok(format!("absent-{}", SecretHash::of(reference.as_bytes())))
        }
        (resolved, _) => resolved,
    }
}

fn resolve(reference: &str, outside: &Outside) -> Result<String, SecretError> {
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

/// Returns a secret that callers can present in a header.
fn read_line(reference: &str, outside: &Outside) -> Result<String, SecretError> {
    let secret = read_secret(reference, outside)?;
    if secret.contains(char::is_control) {
        return Err(SecretError::ControlCharacters(reference.into()));
    }
    Ok(secret)
}
