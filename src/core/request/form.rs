//! A body in `multipart/form-data`. The engine reads it with another parser than ours, so a form that two parsers could
//! read differently is refused: the model that a key was checked for must be the one that runs.

mod parameters;

use std::convert::Infallible;
use std::ops::Range;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, header};
use memchr::memmem;
use serde_json::{Map, Value};

use self::parameters::Parameters;
use crate::core::engine::{Cause, Failure};
use crate::core::wire::pieces::Pieces;

const MEDIA_TYPE: &str = "multipart/form-data";
/// The engines take no more fields than this either.
const MAX_PARTS: usize = 1000;
const MAX_PART_HEAD: usize = 8 << 10;
/// RFC 2046 allows 70 characters, and some clients use a few more.
const MAX_BOUNDARY: usize = 200;
/// Planning sees only this much of a field's name and of its value.
const MAX_TEXT: usize = 1 << 10;
/// Older releases of Starlette decode the names of fields with the form's charset. These leave ASCII as it is.
const CHARSETS: [&str; 3] = ["utf-8", "us-ascii", "iso-8859-1"];
/// Some parsers undo any other `Content-Transfer-Encoding`, and some do not.
const TRANSFER_ENCODINGS: [&str; 3] = ["7bit", "8bit", "binary"];
/// The words that Pydantic reads as true.
const TRUE: [&str; 6] = ["1", "on", "t", "true", "y", "yes"];

/// A form's bytes, and where its parts are in them.
pub struct Form {
    bytes: Bytes,
    /// The boundary, after its two hyphens.
    delimiter: String,
    parts: Vec<Part>,
    /// The offset of the delimiter that closes the form.
    end: usize,
}

struct Part {
    name: String,
    is_file: bool,
    value: Range<usize>,
}

impl Form {
    /// Returns whether the headers say that the body is a form, and no coding hides it.
    pub fn is_announced(headers: &HeaderMap) -> bool {
        let is_form = |value: &http::HeaderValue| {
            let start = value.as_bytes().get(..MEDIA_TYPE.len());
            start.is_some_and(|start| start.eq_ignore_ascii_case(MEDIA_TYPE.as_bytes()))
        };
        headers.get_all(header::CONTENT_TYPE).iter().any(is_form)
            && !headers.contains_key(header::CONTENT_ENCODING)
    }

    /// Reads a form. While it does, it holds a second copy of the bytes.
    pub fn read(headers: &HeaderMap, bytes: Bytes) -> Result<Self, Failure> {
        let boundary = boundary(headers)?;
        let delimiter = format!("--{boundary}");
        let offsets = delimiter_offsets(&bytes, &delimiter)?;
        // All of the body is at hand, so the reader never waits.
        let parts = read_parts(&bytes, boundary, &offsets).now_or_never().ok_or_else(stray_boundary)??;
        let form = Self { end: offsets[parts.len()], bytes, delimiter, parts };
        form.check_model()?;
        Ok(form)
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Returns the fields as a JSON object, on which a form is planned like any other request. `stream` is a flag, and
    /// the rest are strings, of which a file's is empty. Of two with one name the last counts, as on the engines.
    pub fn fields_as_json(&self) -> Bytes {
        let mut fields = Map::new();
        for part in &self.parts {
            let value = if part.is_file { &[] } else { &self.bytes[part.value.clone()] };
            let text = String::from_utf8_lossy(&value[..value.len().min(MAX_TEXT)]);
            let value = match &*part.name {
                "stream" => TRUE.iter().any(|word| text.eq_ignore_ascii_case(word)).into(),
                _ => text.into(),
            };
            fields.insert(part.name.clone(), value);
        }
        Value::Object(fields).to_string().into()
    }

    /// Returns the form with this name in its `model` field. Every other byte is the client's own.
    pub fn with_model(&self, name: &str) -> Pieces {
        let (replaced, text) = match self.models().next() {
            Some(part) => (part.value.clone(), name.to_owned()),
            None => {
                let head = "Content-Disposition: form-data; name=\"model\"";
                (self.end..self.end, format!("{}\r\n{head}\r\n\r\n{name}\r\n", self.delimiter))
            }
        };
        vec![self.bytes.slice(..replaced.start), text.into(), self.bytes.slice(replaced.end..)].into()
    }

    fn models(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(|part| part.name == "model")
    }

    fn check_model(&self) -> Result<(), Failure> {
        let invalid = |message: String| Err(Failure::about(Cause::InvalidValue, "model", message));
        let mut models = self.models();
        let Some(model) = models.next() else { return Ok(()) };
        if models.next().is_some() {
            return invalid("model is given more than once; send it once".into());
        }
        if model.is_file {
            return invalid("model is sent as a file; send it as a plain field, without a filename".into());
        }
        if model.value.len() > MAX_TEXT || str::from_utf8(&self.bytes[model.value.clone()]).is_err() {
            return invalid(format!("model must be a name of at most {MAX_TEXT} bytes in UTF-8"));
        }
        Ok(())
    }
}

fn boundary(headers: &HeaderMap) -> Result<String, Failure> {
    let wrong = || {
        malformed("send one `Content-Type: multipart/form-data`, with one boundary and no charset but UTF-8")
    };
    let mut values = headers.get_all(header::CONTENT_TYPE).iter();
    let (Some(value), None) = (values.next(), values.next()) else { return Err(wrong()) };
    let parameters = Parameters::read(value.as_bytes(), MEDIA_TYPE).ok_or_else(wrong)?;
    let is_plain = |name| parameters.is_unambiguous(name);
    if !is_plain("boundary")
        || !is_plain("charset")
        || !parameters.get("charset").is_none_or(among(&CHARSETS))
    {
        return Err(wrong());
    }
    let boundary = parameters.get("boundary").filter(|boundary| (1..=MAX_BOUNDARY).contains(&boundary.len()));
    let boundary = boundary.filter(|boundary| boundary.is_ascii() && boundary.trim_ascii() == *boundary);
    Ok(String::from_utf8_lossy(boundary.ok_or_else(wrong)?).into_owned())
}

/// Returns each place at which any parser might see a delimiter, which is wherever one begins a line.
fn delimiter_offsets(bytes: &[u8], delimiter: &str) -> Result<Vec<usize>, Failure> {
    let mut found = memmem::find_iter(bytes, delimiter);
    let first =
        found.next().ok_or_else(|| malformed("the boundary in its Content-Type is not in the body"))?;
    if first > 0 && !bytes[..first].ends_with(b"\r\n") {
        return Err(stray_boundary());
    }
    let others = found.filter(|&offset| matches!(bytes[offset - 1], b'\r' | b'\n'));
    let offsets: Vec<_> = [first].into_iter().chain(others).take(MAX_PARTS + 2).collect();
    if offsets.len() > MAX_PARTS + 1 {
        return Err(malformed(&format!("send at most {MAX_PARTS} parts")));
    }
    for (&start, &end) in offsets.iter().zip(&offsets[1..]) {
        if memmem::find(&bytes[start..end.min(start + MAX_PART_HEAD)], b"\r\n\r\n").is_none() {
            let most = MAX_PART_HEAD >> 10;
            return Err(malformed(&format!(
                "end each part's headers within {most} KiB, and its lines with CRLF"
            )));
        }
    }
    Ok(offsets)
}

/// Returns the parts, if there is exactly one between each two of `offsets`.
async fn read_parts(bytes: &Bytes, boundary: String, offsets: &[usize]) -> Result<Vec<Part>, Failure> {
    // multer's errors quote the client's text, which a failure's message must not.
    let broken =
        |_| malformed("send whole parts with CRLF line ends, and close the form with its boundary and `--`");
    let mut reader = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(bytes.clone())]), boundary);
    let mut parts = Vec::new();
    while let Some(mut field) = reader.next_field().await.map_err(broken)? {
        let mut length = 0;
        while let Some(chunk) = field.chunk().await.map_err(broken)? {
            length += chunk.len();
        }
        let Some(&[start, next]) = offsets.get(parts.len()..parts.len() + 2) else {
            return Err(stray_boundary());
        };
        let head_length = memmem::find(&bytes[start..next], b"\r\n\r\n").ok_or_else(stray_boundary)?;
        let value_start = start + head_length + b"\r\n\r\n".len();
        if value_start + length + b"\r\n".len() != next {
            return Err(stray_boundary());
        }
        parts.push(Part::new(
            field.headers(),
            &bytes[start..][..head_length],
            value_start..value_start + length,
        )?);
    }
    if parts.len() + 1 == offsets.len() { Ok(parts) } else { Err(stray_boundary()) }
}

impl Part {
    /// `head` is the text that `headers` were read from, after a line with the delimiter.
    fn new(headers: &HeaderMap, head: &[u8], value: Range<usize>) -> Result<Self, Failure> {
        // The map keeps one of two headers with the same name, so it then has fewer than there are lines.
        if memchr::memchr_iter(b'\n', head).count() != headers.len() {
            return Err(malformed("send each header of a part once"));
        }
        let coding = headers.get("content-transfer-encoding");
        if !coding.is_none_or(|coding| among(&TRANSFER_ENCODINGS)(coding.as_bytes())) {
            return Err(malformed("send each part as it is, without a Content-Transfer-Encoding"));
        }
        // multer's own reading of this header would take a `name=` inside a filename for the part's name.
        let wrong = || {
            malformed("give each part `Content-Disposition: form-data; name=\"NAME\"`, with one plain name")
        };
        let disposition = headers.get(header::CONTENT_DISPOSITION).ok_or_else(wrong)?;
        let parameters = Parameters::read(disposition.as_bytes(), "form-data").ok_or_else(wrong)?;
        let name = parameters.get("name").filter(|name| name.len() <= MAX_TEXT).ok_or_else(wrong)?;
        if !parameters.is_unambiguous("name") {
            return Err(wrong());
        }
        let is_file = parameters.get("filename").or(parameters.get("filename*")).is_some();
        Ok(Self { name: String::from_utf8_lossy(name).into_owned(), is_file, value })
    }
}

fn among(words: &[&str]) -> impl Fn(&[u8]) -> bool {
    move |text| words.iter().any(|word| text.eq_ignore_ascii_case(word.as_bytes()))
}

fn stray_boundary() -> Failure {
    malformed("its boundary occurs inside a part or outside the form; choose another")
}

fn malformed(fix: &str) -> Failure {
    Failure::new(Cause::MalformedBody, format!("the form is not valid or not clear: {fix}"))
}

#[cfg(test)]
mod tests;
