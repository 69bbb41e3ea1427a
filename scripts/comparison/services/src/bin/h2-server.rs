//! hyper's HTTP/2 server for a conformance suite. It prints the TCP address that the suite is to dial.
//!
//! Such suites speak only TCP. So on verbline that address is a relay's, which copies bytes both ways.

use anyhow::Result;
use bytes::Bytes;
use clap::Parser;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use std::net::{Ipv4Addr, SocketAddr};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
};
use verbline::Device;
use verbline_http::{Listener, Socket};
use verbline_services::Options;

async fn answer(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    request.into_body().collect().await?;
    Ok(Response::new("an answer of more than a few bytes".into()))
}

fn serve(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    let http = http2::Builder::new(TokioExecutor::new());
    tokio::spawn(http.serve_connection(TokioIo::new(socket), service_fn(answer)));
}

/// Each direction ends by itself, so that the server's last words arrive although it has stopped reading.
async fn relay(mut outside: TcpStream, device: Device, server: SocketAddr) -> Result<()> {
    let inside = Socket::from(device.connect(server).await?);
    let ((from_suite, to_suite), (from_server, to_server)) =
        (outside.split(), tokio::io::split(inside));
    tokio::join!(forward(from_suite, to_server), forward(from_server, to_suite));
    Ok(())
}

async fn forward(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    _ = copy(&mut from, &mut to).await;
    _ = to.shutdown().await;
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let mut inside = None;
    if let Some(device) = options.device()? {
        let listener = Listener::from(device.listen(options.address).await?);
        inside = Some((device, listener.local_addr()?));
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                serve(socket);
            }
        });
    }
    let outside = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    println!("{}", outside.local_addr()?);
    loop {
        let (stream, _) = outside.accept().await?;
        stream.set_nodelay(true)?;
        match inside.clone() {
            Some((device, server)) => drop(tokio::spawn(relay(stream, device, server))),
            None => serve(stream),
        }
    }
}
