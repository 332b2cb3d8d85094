//! The log's keyed digests. A plain hash of a short prompt could be guessed.

pub fn digest(key: &blake3::Hash, bytes: &[u8]) -> String {
    short_hex(blake3::keyed_hash(key.as_bytes(), bytes))
}

/// Returns the id by which a segment's first line names its key.
pub fn key_id(key: &blake3::Hash) -> String {
    super::chain::ChainKey::derive(key).id()
}

/// Returns the first half of a hash, in hex.
pub fn short_hex(hash: blake3::Hash) -> String {
    let mut text = vec![0; blake3::OUT_LEN];
    hex::encode_to_slice(&hash.as_bytes()[..blake3::OUT_LEN / 2], &mut text)
        .expect("a byte takes two digits");
    String::from_utf8(text).expect("hex is ASCII")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_short_hash_is_the_start_of_the_whole() {
        let hash = blake3::hash(b"a");
        assert_eq!(super::short_hex(hash), hash.to_hex()[..32]);
    }
}
