//! The events that replicas exchange. Any change to these types, to the fingerprint or to a backend's id needs a new
//! [`VERSION`], because replicas skip batches of another version.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::core::request::MAX_SEQUENCES;
use crate::core::routing::{Arrival, BackendId, Fingerprint};

pub const VERSION: &[u8] = b"2";

/// One entry of the stream. An empty one says that its replica lives.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct EventBatch {
    /// The replica's instance in its audit log.
    pub replica: u128,
    /// A gap means that events were lost.
    pub seq: u64,
    /// These two are hashes of what must be alike for digests and arms to agree.
    pub audit_key: u64,
    pub config: u64,
    /// The backends for which the replica has requests waiting.
    pub awaited: Vec<BackendId>,
    pub events: Vec<PeerEvent>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerEvent {
    /// `max_engine_requests` is the most that the request can add to the engine's count of requests.
    Sent {
        request: u64,
        backend: BackendId,
        rank: u16,
        max_engine_requests: u64,
        sent: SentRequest,
    },
    FirstToken {
        request: u64,
    },
    Ended {
        request: u64,
        served: bool,
    },
    /// The replica has sent requests of its own, to learn a backend's defaults.
    Probed {
        backend: BackendId,
        requests: u64,
    },
    /// The replica has served its last request. One that falls silent without this may still be serving.
    Leaving,
    /// A request has joined the queue. It only makes a batch go out, with its `awaited`.
    Queued,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SentRequest {
    model: u64,
    streams: bool,
    sequences: u64,
    /// The tokens that each sequence is expected to generate. It is known once the request has been placed.
    pub expected_output: u64,
    #[serde(serialize_with = "write_prompt", deserialize_with = "read_prompt")]
    prompt: Arc<Fingerprint>,
}

/// A block's hash and length. A length is shorter to write than the block's end, and cannot be out of order.
type WireBlock = ([u8; 8], u32);

/// This is more than any fingerprint has.
const MAX_BLOCKS: usize = 4096;

impl EventBatch {
    pub fn write(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

impl SentRequest {
    pub fn of(arrival: &Arrival) -> Self {
        Self {
            model: arrival.model,
            streams: arrival.streams,
            sequences: arrival.sequences,
            expected_output: 0,
            prompt: arrival.prompt.clone(),
        }
    }

    pub fn arrival_at(self, backend: BackendId) -> Arrival {
        let Self { model, streams, sequences, expected_output, prompt } = self;
        Arrival {
            tenant: Default::default(),
            max_output: Some(expected_output),
            prompt,
            eligible: [backend].into(),
            is_pinned: true,
            precedence: Default::default(),
            ignores_pause: false,
            model,
            streams,
            sequences: sequences.min(MAX_SEQUENCES),
            session: None,
            bytes: 0,
        }
    }
}

fn write_prompt<S: Serializer>(prompt: &Fingerprint, serializer: S) -> Result<S::Ok, S::Error> {
    let mut start = 0;
    serializer.collect_seq(prompt.to_blocks().map(|(hash, end)| -> WireBlock {
        let length = end - start;
        start = end;
        (hash.to_le_bytes(), u32::try_from(length).unwrap_or(u32::MAX))
    }))
}

fn read_prompt<'d, D: Deserializer<'d>>(deserializer: D) -> Result<Arc<Fingerprint>, D::Error> {
    let mut end = 0;
    let blocks =
        Vec::<WireBlock>::deserialize(deserializer)?.into_iter().take(MAX_BLOCKS).map(|(hash, length)| {
            end += u64::from(length);
            (u64::from_le_bytes(hash), end)
        });
    Ok(Arc::new(Fingerprint::from_blocks(blocks)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::wire::json::{Json, Object};

    const BYTES: &str = "0102030401c1e2b39fb9e8c39909040007c1e2b39fb9e8c3990901020501060801f67c110804d5945b10010702070103c1e2b39fb9e8c3990903";

    #[test]
    fn version_2_is_these_bytes_and_no_part_of_them_is_a_batch() {
        let body =
            Object::of(Json::parse(br#"{"messages":[{"role":"user","content":"Hi"}]}"#).unwrap()).unwrap();
        let prompt = Arc::new(Fingerprint::of(&body, &["messages"], "m", ""));
        let sent = SentRequest { model: 5, streams: true, sequences: 6, expected_output: 8, prompt };
        let backend = BackendId::of("http://a");
        let events = vec![
            PeerEvent::Sent { request: 7, backend, rank: 1, max_engine_requests: 2, sent },
            PeerEvent::FirstToken { request: 7 },
            PeerEvent::Ended { request: 7, served: true },
            PeerEvent::Probed { backend, requests: 3 },
        ];
        let batch =
            EventBatch { replica: 1, seq: 2, audit_key: 3, config: 4, awaited: vec![backend], events };
        let bytes = batch.write();
        assert_eq!((VERSION, &*hex::encode(&bytes)), (&b"2"[..], BYTES));
        assert_eq!(EventBatch::read(&bytes), Some(batch));
        assert!((0..bytes.len()).all(|length| EventBatch::read(&bytes[..length]).is_none()));
    }
}
