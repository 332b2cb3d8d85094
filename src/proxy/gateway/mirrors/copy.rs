//! One copy, from its start to its record. It takes the path of any request, and reads the reply itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::request::Parts;
use http_body_util::{BodyExt, Either};
use tokio::sync::watch;
use tokio::time::timeout;

use super::{KeptReply, Original};
use crate::core::config::Config;
use crate::core::engine::{Cause, Failure, Outcome};
use crate::core::mirror::{CopyOf, Ended, compare, endangers_users};
use crate::core::record::{DropReason, MirrorRecord, RequestRecord};
use crate::core::request::{Credentials, ParsedRequest};
use crate::core::sampling::stateful_field;
use crate::core::sync::lock;
use crate::proxy::backends::Backend;
use crate::proxy::gateway::record_guard::RecordGuard;
use crate::proxy::gateway::relay::Relay;
use crate::proxy::gateway::{Gateway, forward};
use crate::proxy::services::run_blocking_if_large;

/// A request that waits in the engine or at another replica gives no sign here, so a copy also looks this often.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// What the request path tells a copy's task.
#[derive(Default)]
pub struct OpenCopy {
    pub backend: Mutex<Option<Arc<Backend>>>,
    /// The record, which the task completes and writes.
    pub record: Mutex<Option<RequestRecord>>,
}

pub(super) async fn run(
    gateway: Arc<Gateway>,
    original: Arc<Original>,
    copy: CopyOf,
    mut is_stopping: watch::Receiver<bool>,
) {
    let config = gateway.config();
    let head = copy.mark(original.request.head.clone(), &original.record);
    let open = Arc::new(OpenCopy::default());
    let guard = RecordGuard::for_copy(
        gateway.clone(),
        config.clone(),
        &head,
        original.request.endpoint,
        open.clone(),
    );
    let mut reply = KeptReply::new(&guard.memory);
    let sent = tokio::select! {
        biased;
        _ = is_stopping.wait_for(|is_stopping| *is_stopping) => Err(DropReason::Ended),
        () = is_in_the_way(&gateway, &open) => Err(DropReason::Load),
        sent = send(&config, &original, &copy, head, guard, &mut reply) => sent,
    };
    // The guard has been dropped by now, and so has left the record.
    let Some(mut record) = lock(&open.record).take() else { return };
    let pair = match sent {
        Ok(_) if record.outcome == Outcome::Shed => Err(DropReason::Load),
        Ok(_) if record.error.as_ref().is_some_and(|error| error.cause == Cause::ShuttingDown) => {
            Err(DropReason::Ended)
        }
        Ok(request) => {
            let ended = [(&original.record, &original.reply), (&record, &reply)];
            let [theirs, ours] = ended.map(|(record, reply)| Ended { record, reply: reply.bytes.as_deref() });
            let size = [&theirs, &ours].iter().filter_map(|ended| ended.reply).map(<[u8]>::len).sum();
            Ok(request
                .body()
                .map(|body| Box::new(run_blocking_if_large(size, || compare(body, theirs, ours)))))
        }
        Err(reason) => Err(reason),
    };
    if let Err(reason) = pair {
        let failure = failure_of(reason);
        (record.outcome, record.error) = (failure.cause.outcome(), Some(failure));
    }
    // Whoever adds up a key's or an arm's requests must not find the copy among them.
    (record.key, record.subject) = (None, None);
    record.experiments.clear();
    record.model.clone_from(&original.record.model);
    let outcome = if pair.is_ok() { record.outcome.into() } else { "dropped" };
    gateway.services.metrics.experiments.count_copy(&copy.mirror, outcome);
    record.mirror = Some(Box::new(MirrorRecord {
        name: copy.mirror,
        phase: copy.phase,
        original: copy.original,
        dropped: pair.as_ref().err().map(|reason| <&str>::from(reason).to_owned()),
        pair: pair.ok().flatten(),
    }));
    gateway.services.audit.write_for_reply(&record);
}

/// Returns the request once it has ended, however that was.
async fn send(
    config: &Config,
    original: &Original,
    copy: &CopyOf,
    head: Parts,
    mut guard: RecordGuard,
    reply: &mut KeptReply,
) -> Result<ParsedRequest, DropReason> {
    let gateway = guard.gateway.clone();
    let mirror = copy.mirror_in(config).map_err(|_| DropReason::Ended)?;
    if endangers_users(&original.record, mirror, &gateway.registry.snapshot().view.active) {
        return Err(DropReason::Risky);
    }
    let _permit = gateway.mirrors.admit(mirror).ok_or(DropReason::Load)?;
    let body = original.request.body.clone().ok_or(DropReason::Load)?;
    gateway.check_audit_log().map_err(|_| DropReason::Load)?;
    // The key's rules and its cache hold for the copy, though its secret may have been rotated since.
    let credentials = original.record.key.clone().map_or(Credentials::InHeaders, Credentials::KeyName);
    let parse = || ParsedRequest::parse(head, original.request.endpoint, credentials, body.clone());
    let request = run_blocking_if_large(body.len(), parse).map_err(|_| DropReason::Load)?;
    if request.body().and_then(stateful_field).is_some() {
        return Err(DropReason::Stateful);
    }
    match forward::forward(&gateway, &request, &mut guard).await {
        Ok(response) => {
            if let Either::Right(mut relay) = Relay::start(response, guard).await.into_body() {
                while let Some(Ok(frame)) = relay.frame().await {
                    reply.add(frame.data_ref().map_or(&[], |bytes| bytes));
                }
            }
        }
        Err(failure) => drop(guard.refuse(&failure).await),
    }
    Ok(request)
}

/// Resolves once a request waits for the copy's backend, if users' requests can go there.
async fn is_in_the_way(gateway: &Gateway, open: &OpenCopy) {
    loop {
        timeout(LOOK_EVERY, gateway.mirrors.someone_waits.notified()).await.ok();
        let Some(backend) = lock(&open.backend).clone() else { continue };
        let snapshot = gateway.registry.snapshot();
        if snapshot.view.active.works_for_users(&backend.pool) && snapshot.load_of(&backend).has_waiters {
            return;
        }
    }
}

fn failure_of(reason: DropReason) -> Failure {
    match reason {
        DropReason::Load => {
            Failure::new(Cause::Overloaded, "the copy was dropped, because there was no room to spare")
        }
        DropReason::Stateful => Failure::new(
            Cause::Undeliverable,
            "the request reads or stores state at the engine, or has it call a tool, so it is not copied",
        ),
        DropReason::Risky => Failure::new(
            Cause::Undeliverable,
            "an engine failed while it ran the request, so it is not copied",
        ),
        DropReason::Ended => {
            Failure::new(Cause::ShuttingDown, "the copy was dropped, because its mirror or the gateway ended")
        }
    }
}
