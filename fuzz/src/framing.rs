//! An HTTP/1 reply has the same head and body under any split, and they are those of a strict reader.

use fastrand::Rng;
use http::Method;

use tokenweir::unstable::framing::{ChunkState, Framing};
use tokenweir::unstable::head;

const CHUNKED: Framing = Framing::Chunked(ChunkState::Size(None), 0);

/// Takes the input as a whole reply, as a chunked body, and as the data of one.
pub fn check(input: &[u8], rng: &mut Rng) -> bool {
    check_body(CHUNKED, input, rng);
    let chunk = |data: &[u8]| [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat();
    let framed = Vec::from_iter(input.chunks(rng.usize(1..300)).chain([&[][..]]).flat_map(chunk));
    assert_eq!(check_body(CHUNKED, &framed, rng), (Framing::Ended, input.to_vec(), Vec::new()));

    let Ok(Some((reply, length))) = head::read(input) else { return false };
    assert!(matches!(head::read(&input[..rng.usize(..length)]), Ok(None)), "half a head waits for the rest");
    let (alone, _) = head::read(&input[..length]).ok().flatten().expect("a head needs no body");
    assert_eq!((alone.status(), alone.headers()), (reply.status(), reply.headers()));
    check_body(Framing::of(&Method::POST, reply.status(), reply.headers()), &input[length..], rng);
    true
}

/// Returns the last state, the body, and what lies beyond it.
fn check_body(start: Framing, input: &[u8], rng: &mut Rng) -> (Framing, Vec<u8>, Vec<u8>) {
    let read = |piece: usize| {
        let mut framing = start;
        let mut body = Vec::new();
        let mut beyond = Vec::new();
        for piece in input.chunks(piece) {
            beyond.extend_from_slice(framing.read(piece, &mut body));
        }
        (framing, body, beyond)
    };
    let whole = read(usize::MAX);
    assert_eq!(read(rng.usize(1..40)), whole, "no split changes the body");
    let expected = match start {
        CHUNKED => dechunk(input),
        Framing::Length(length) => {
            input.split_at_checked(length as usize).map(|(body, rest)| (body.into(), rest))
        }
        _ => None,
    };
    if let Some((body, beyond)) = expected {
        assert_eq!(whole, (Framing::Ended, body, beyond.to_vec()));
        let short = &input[..rng.usize(..input.len() - beyond.len())];
        let mut framing = start;
        framing.read(short, &mut Vec::new());
        assert!(!matches!(framing, Framing::Ended | Framing::Invalid), "a body cut short is not whole");
    }
    whole
}

/// Returns a chunked body and what follows it. This is the reference, and takes only what RFC 9112 lets a server send.
fn dechunk(mut input: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let mut body = Vec::new();
    loop {
        let size = line(&mut input)?.split(|&byte| byte == b';').next()?;
        let size = str::from_utf8(size).ok().filter(|size| !size.starts_with('+'))?;
        let (data, rest) = input.split_at_checked(usize::from_str_radix(size, 16).ok()?)?;
        if data.is_empty() {
            while let trailer @ [_, ..] = line(&mut input)? {
                let name =
                    trailer.iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'-').count();
                if name == 0 || trailer.get(name) != Some(&b':') {
                    return None;
                }
            }
            return Some((body, input));
        }
        body.extend_from_slice(data);
        input = rest.strip_prefix(b"\r\n")?;
    }
}

fn line<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (line, rest) = input.split_at(input.iter().position(|byte| b"\r\n".contains(byte))?);
    *input = rest.strip_prefix(b"\r\n")?;
    Some(line)
}
