//! Just enough HTTP/1.1 for both ends, so that the proxy between them gets most of the machine.

use anyhow::{Result, bail, ensure};
use httparse::Status;
use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const READ_AT_LEAST: usize = 2048;

pub struct Connection {
    socket: TcpStream,
    buffer: Vec<u8>,
    /// The number of bytes at the start of `buffer` that have been taken.
    consumed: usize,
}

pub struct MessageHead {
    pub path_or_status: String,
    /// It is `None` for a chunked body.
    length: Option<usize>,
}

impl Connection {
    pub fn new(socket: TcpStream) -> Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self { socket, buffer: Vec::new(), consumed: 0 })
    }

    pub async fn connect(port: u16) -> Result<Self> {
        Self::new(TcpStream::connect(("127.0.0.1", port)).await?)
    }

    pub async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.socket.write_all(bytes).await?)
    }

    pub async fn head(&mut self) -> Result<MessageHead> {
        let end = loop {
            match memmem::find(&self.buffer[self.consumed..], b"\r\n\r\n") {
                Some(end) => break end + 4,
                None => self.fill(0).await?,
            }
        };
        let mut lines = str::from_utf8(self.take(end).await?)?.lines();
        let path_or_status =
            lines.next().and_then(|line| line.split(' ').nth(1)).unwrap_or_default().to_owned();
        let mut length = Some(0);
        for (name, value) in lines.filter_map(|line| line.split_once(':')) {
            if name.eq_ignore_ascii_case("content-length") {
                length = Some(value.trim().parse()?);
            } else if name.eq_ignore_ascii_case("transfer-encoding") {
                length = None;
            }
        }
        Ok(MessageHead { path_or_status, length })
    }

    /// Gives each piece of the body to `piece`. A body with a length comes as one.
    pub async fn body(&mut self, head: &MessageHead, mut piece: impl FnMut(&[u8])) -> Result<()> {
        if let Some(length) = head.length {
            piece(self.take(length).await?);
            return Ok(());
        }
        loop {
            match httparse::parse_chunk_size(&self.buffer[self.consumed..]) {
                Ok(Status::Complete((start, size))) => {
                    let end = start + size as usize;
                    let chunk = self.take(end + "\r\n".len()).await?;
                    if size == 0 {
                        return Ok(());
                    }
                    piece(&chunk[start..end]);
                }
                Ok(Status::Partial) => self.fill(0).await?,
                Err(_) => bail!("a chunk has no valid size"),
            }
        }
    }

    async fn take(&mut self, length: usize) -> Result<&[u8]> {
        while self.buffer.len() - self.consumed < length {
            self.fill(length - (self.buffer.len() - self.consumed)).await?;
        }
        self.consumed += length;
        Ok(&self.buffer[self.consumed - length..self.consumed])
    }

    async fn fill(&mut self, missing: usize) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.consumed));
        self.buffer.reserve(missing.max(READ_AT_LEAST));
        ensure!(self.socket.read_buf(&mut self.buffer).await? > 0, "the connection was closed");
        Ok(())
    }
}
