//! The accept loop.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

/// Further connections wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 65_536;
/// Also bounds a request's head. hyper's default of 400 KiB doubles what idle connections hold.
const BUFFER: usize = 64 << 10;
/// Also how long an idle connection is kept: longer than clients and load balancers keep theirs.
const READ_HEAD: Duration = Duration::from_secs(620);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub async fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let named =
        |error: io::Error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"));
    TcpListener::bind(address).await.map_err(named)
}

/// Answers with `handle` until `stop`, then returns once the open requests have ended.
pub async fn serve<H, F, B>(listener: TcpListener, handle: H, stop: impl Future<Output = ()>)
where
    H: Fn(Request<Incoming>) -> F + Clone + Send + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    serve_until(listener, handle, stop, std::future::pending()).await;
}

/// As [`serve`], but once `overdue` resolves, the requests that are still open are dropped.
pub async fn serve_until<H, F, B>(
    listener: TcpListener,
    handle: H,
    stop: impl Future<Output = ()>,
    overdue: impl Future<Output = ()>,
) where
    H: Fn(Request<Incoming>) -> F + Clone + Send + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let service = tower::service_fn(move |request| {
        let reply = handle(request);
        async { Ok::<_, Infallible>(reply.await) }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(READ_HEAD).max_buf_size(BUFFER);
    let (graceful, mut open) = (GracefulShutdown::new(), JoinSet::new());
    let mut stop = pin!(stop);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept(), if open.len() < MAX_CONNECTIONS => accepted,
            // A broken connection is the client's affair; its request leaves its own record.
            Some(_) = open.join_next() => continue,
            () = &mut stop => break,
        };
        let Ok((socket, _)) = accepted else {
            // Out of file descriptors, most likely: wait for one instead of spinning.
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        socket.set_nodelay(true).ok();
        let service = TowerToHyperService::new(service.clone());
        open.spawn(graceful.watch(http.serve_connection(TokioIo::new(socket), service)));
    }
    drop(listener);
    tokio::select! {
        () = graceful.shutdown() => {}
        () = overdue => {}
    }
    open.shutdown().await;
}

pub fn json_reply(status: StatusCode, body: &serde_json::Value) -> Response<Full<Bytes>> {
    let mut reply = Response::new(Full::from(body.to_string()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}
