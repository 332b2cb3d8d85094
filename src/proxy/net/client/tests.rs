use http::{HeaderMap, header};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use proptest::prelude::*;
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::*;
use crate::core::config::Tls;

const OK: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
const CHUNKED: &str = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";
const TIMEOUT: Duration = Duration::from_secs(60);
/// This is more than the kernel's buffers take.
const LARGE: usize = 24 << 20;

type WholeReply = (StatusCode, HeaderMap, Bytes);

fn origin() -> pool::Origin {
    (http::uri::Scheme::HTTP, "engine".parse().unwrap())
}

async fn read_head(socket: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap().into());
    }
    head
}

/// Reads one request, and returns its head and its body.
async fn answer(socket: &mut (impl AsyncRead + AsyncWrite + Unpin), reply: &str) -> (String, Vec<u8>) {
    let head = read_head(socket).await;
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    socket.read_exact(&mut body).await.unwrap();
    // A client may give up on a faulty reply.
    socket.write_all(reply.as_bytes()).await.and(socket.flush().await).ok();
    (head, body)
}

/// Returns a connection on which `reply` comes `piece` bytes at a time, and which the engine then closes.
fn replying(reply: &str, piece: usize) -> DuplexStream {
    let ((ours, mut theirs), reply) = (duplex(piece), reply.to_owned());
    tokio::spawn(async move { answer(&mut theirs, &reply).await });
    ours
}

async fn ask(socket: DuplexStream, pool: &Arc<Pool>, request: Request<Pieces>) -> io::Result<WholeReply> {
    let reply = ResponseBody::start(Box::pin(socket), (pool.clone(), origin()), request.into_parts());
    let (head, body) = reply.await?.into_parts();
    Ok((head.status, head.headers, body.collect().await?.to_bytes()))
}

async fn read(reply: &str, piece: usize) -> io::Result<WholeReply> {
    ask(replying(reply, piece), &Arc::default(), Request::default()).await
}

async fn read_with_hyper(reply: &str) -> hyper::Result<WholeReply> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(replying(reply, 999))).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(Request::new(Empty::<Bytes>::new())).await?.into_parts();
    Ok((head.status, head.headers, body.collect().await?.to_bytes()))
}

async fn listen(scheme: &str) -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("{scheme}://{}/", listener.local_addr().unwrap());
    (listener, url)
}

async fn post(client: &HttpClient, url: &str, size: usize) -> Result<FetchedReply, NetError> {
    client.fetch(url, Some(vec![b'x'; size].into()), None, TIMEOUT).await
}

fn replies() -> impl Strategy<Value = (String, String)> {
    let chunks = prop::collection::vec(("[a-h0\r\n]{1,20}", "(| |;a=b)"), 0..4);
    let chunked = (chunks, "(x: y\r\n){0,2}").prop_map(|(chunks, trailers)| {
        let chunks =
            chunks.iter().map(|(data, extension)| format!("{:x}{extension}\r\n{data}\r\n", data.len()));
        (
            "Transfer-Encoding: chunked\r\n".into(),
            format!("{}0\r\n{trailers}\r\n", chunks.collect::<String>()),
        )
    });
    let measured = "[a-h]{0,30}".prop_map(|body| (format!("Content-Length: {}\r\n", body.len()), body));
    let start = "(HTTP/1\\.1 10[03] Wait\r\n(a: b\r\n)?\r\n){0,2}HTTP/1\\.1 (200|204|304|400|503)( Why)?\r\n([aB]: ?[a-c ]{0,4}\r\n){0,3}";
    (start, prop_oneof![3 => chunked, 1 => measured, 1 => (Just(String::new()), "[a-h]{0,30}")])
        .prop_map(|(start, (framing, body))| (format!("{start}{framing}\r\n"), body))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_reply_whole_cut_or_spoilt_means_what_it_means_to_hyper_however_it_is_split(
        (head, mut body) in replies(),
        (at, lost, added) in (any::<prop::sample::Index>(), 0..2_usize, "[01g \r]?"),
        cut in prop::option::weighted(0.2, any::<prop::sample::Index>()),
        piece in prop_oneof![1..9_usize, Just(999)],
    ) {
        let at = at.index(body.len() + 1);
        body.replace_range(at..(at + lost).min(body.len()), &added);
        let mut reply = head + &body;
        reply.truncate(cut.map_or(usize::MAX, |cut| cut.index(reply.len())));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let (ours, hypers) = runtime.block_on(async { (read(&reply, piece).await, read_with_hyper(&reply).await) });
        prop_assert_eq!(ours.ok(), hypers.ok(), "{:?}", reply);
    }
}

#[tokio::test]
async fn a_faulty_reply_is_an_error_that_names_the_fault() {
    let start = "HTTP/1.1 200 OK\r\n";
    for (reply, cause) in [
        (String::new(), "before the reply's head"),
        ("SSH-2.0-OpenSSH\r\n".into(), "version"),
        ("HTTP/1.1 101 Switching\r\n\r\n".into(), "switches protocols"),
        (format!("{start}a: {}", "x".repeat(1 << 20)), "too large"),
        ("HTTP/1.1 100 Continue\r\n\r\n".repeat(9999), "too large"),
        (format!("{start}{}\r\n", "a: b\r\n".repeat(101)), "too many headers"),
        (format!("{start}content-length: 1\r\ncontent-length: 2\r\n\r\nab"), "not one number"),
        (format!("{start}content-length: 3\r\n\r\nab"), "before the reply's end"),
        (format!("{CHUNKED}2\r\nab\r\n"), "before the reply's end"),
        (format!("{CHUNKED}2\r\nabc\r\n0\r\n\r\n"), "malformed"),
    ] {
        let error = read(&reply, 4096).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{reply:.60}: {error}");
    }
}

#[tokio::test]
async fn a_length_beside_a_coding_is_not_passed_on() {
    let reply = CHUNKED.replacen("\r\n", "\r\ncontent-length: 1\r\n", 1) + "2\r\nok\r\n0\r\n\r\n";
    let (_, headers, body) = read(&reply, 999).await.unwrap();
    assert_eq!((headers.get(header::CONTENT_LENGTH), &body[..]), (None, &b"ok"[..]));
}

#[tokio::test]
async fn a_request_arrives_whole_wherever_its_writes_stop() {
    let pieces: Vec<_> = (0..40).map(|piece| Bytes::from(format!("{piece:02}"))).collect();
    for room in [1, 7, 999] {
        let request =
            Request::post("http://user:secret@engine:8000/v1/a?b=c").header("x-a", "1").header("x-a", "2");
        let request = request
            .header("host", "gateway")
            .header("content-length", "1")
            .header("transfer-encoding", "chunked");
        let ((ours, mut theirs), pool) = (duplex(room), Arc::default());
        let (reply, (head, body)) = tokio::join!(
            ask(ours, &pool, request.body(pieces.clone().into()).unwrap()),
            answer(&mut theirs, OK)
        );
        assert_eq!(
            head,
            "POST /v1/a?b=c HTTP/1.1\r\nhost: engine:8000\r\nx-a: 1\r\nx-a: 2\r\ncontent-length: 80\r\n\r\n"
        );
        assert_eq!((body, reply.unwrap().2), (pieces.concat(), "ok".into()));
    }
}

#[tokio::test]
async fn a_connection_is_kept_only_if_nothing_of_its_last_exchange_can_spoil_the_next() {
    for (reply, unread, is_kept) in [
        (OK.to_owned(), 0, true),
        (format!("{CHUNKED}2\r\nok\r\n0\r\na: b\r\n\r\n"), 0, true),
        ("HTTP/1.1 204 No Content\r\n\r\n".into(), 0, true),
        (OK.replacen("\r\n", "\r\nconnection: a, Close\r\n", 1), 0, false),
        (OK.replace("1.1", "1.0"), 0, false),
        (OK.repeat(2), 0, false),
        (OK.into(), 9999, false),
    ] {
        let ((ours, mut theirs), pool) = (duplex(999), Arc::default());
        let engine = async {
            read_head(&mut theirs).await;
            theirs.write_all(reply.as_bytes()).await
        };
        tokio::try_join!(ask(ours, &pool, Request::new(Bytes::from(vec![0; unread]).into())), engine)
            .unwrap();
        assert_eq!(pool.take(&origin(), &RestartSigns::default()).is_some(), is_kept, "{reply}");
    }
}

#[tokio::test]
async fn a_kept_connection_is_not_used_once_the_engine_has_closed_it_or_spoken_on_it() {
    for unasked_reply in [None, Some("HTTP/1.1 408 Request Timeout\r\n\r\n")] {
        let ((ours, mut theirs), pool) = (duplex(999), Arc::default());
        tokio::join!(ask(ours, &pool, Request::default()), answer(&mut theirs, OK)).0.unwrap();
        match unasked_reply {
            Some(reply) => theirs.write_all(reply.as_bytes()).await.unwrap(),
            None => theirs.shutdown().await.unwrap(),
        }
        assert!(pool.take(&origin(), &RestartSigns::default()).is_none(), "{unasked_reply:?}");
    }
}

#[tokio::test]
async fn a_refusal_that_comes_before_the_body_is_read_counts_though_the_engine_hangs_up() {
    let (listener, url) = listen("http").await;
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        read_head(&mut socket).await;
        socket.write_all(OK.replace("200", "413").as_bytes()).await.unwrap();
    });
    let reply = post(&HttpClient::new(), &url, LARGE).await.unwrap();
    assert_eq!((reply.status.as_u16(), &reply.body[..]), (413, &b"ok"[..]));
}

#[tokio::test]
async fn each_chunk_comes_as_it_arrives_and_dropping_the_body_hangs_up() {
    let ((listener, url), client) = (listen("http").await, HttpClient::new());
    let engine = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        answer(&mut socket, &format!("{CHUNKED}9\r\nhalf")).await;
        socket
    };
    let exchange = async {
        let request = Request::get(url).body(Pieces::default()).unwrap();
        client.connect(request.uri(), &RestartSigns::default()).await?.send(request).await
    };
    let (reply, mut socket) = tokio::join!(exchange, engine);
    let mut body = reply.unwrap().into_body();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "half");
    drop(body);
    assert!(tokio::time::timeout(TIMEOUT, socket.read_u8()).await.unwrap().is_err());
}

#[tokio::test]
async fn tls_carries_large_bodies_both_ways_on_one_connection_to_a_trusted_engine_only() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (trusted, key) =
        ([made.cert.der().clone()], PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into()));
    let config =
        ServerConfig::builder_with_provider(Tls::crypto()).with_safe_default_protocol_versions().unwrap();
    let config = config.with_no_client_auth().with_single_cert(trusted.to_vec(), key).unwrap();
    let (acceptor, (listener, url)) = (TlsAcceptor::from(Arc::new(config)), listen("https").await);
    let size = 1 << 20;
    let engine = tokio::spawn(async move {
        assert!(acceptor.accept(listener.accept().await.unwrap().0).await.is_err());
        let mut socket = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
        drop(listener);
        let reply = format!("{CHUNKED}{size:x}\r\n{}\r\n0\r\n\r\n", "y".repeat(size));
        [answer(&mut socket, &reply).await.1.len(), answer(&mut socket, &reply).await.1.len()]
    });
    let refused = post(&HttpClient::new(), &url, 1).await.err().unwrap();
    assert!(matches!(&refused, NetError::Connect(why) if why.contains("certificate")), "{refused}");
    let client = HttpClient::build(TIMEOUT, &trusted);
    for _ in 0..2 {
        assert_eq!(post(&client, &url, size).await.unwrap().body, "y".repeat(size));
    }
    assert_eq!(engine.await.unwrap(), [size; 2]);
}
