//! `tokenweir mock-engine`.

use std::net::SocketAddr;

use super::{CommandResult, Exit, block_on, terminated};
use crate::proxy::net;
use crate::tools::mock;

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    #[command(flatten)]
    options: mock::MockOptions,
}

pub fn run(args: Args) -> CommandResult {
    block_on(async {
        let listener = net::bind(args.listen).await?;
        let address = listener.local_addr()?;
        let terminated = terminated()?;
        // The accept loop is the first to poll this, so a mock that cannot start announces nothing.
        let stop = async {
            eprintln!("mock engine listening on http://{address}");
            terminated.await;
        };
        mock::serve(listener, args.options, stop).await?;
        Ok(Exit::Fine)
    })
}
