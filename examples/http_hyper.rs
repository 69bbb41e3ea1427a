//! HTTP/1.1 through hyper, with a connection's byte stream in place of a socket.
//!
//! ```text
//! cargo run --example http_hyper --features tokio
//! ```

use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
    client, server,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use verbline::{Device, Listener};

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

async fn shout(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    let body = request.into_body().collect().await?.to_bytes();
    Ok(Response::new(body.to_ascii_uppercase().into()))
}

async fn serve(listener: Listener) -> Outcome {
    loop {
        let socket = TokioIo::new(listener.accept().await?.into_byte_stream());
        tokio::spawn(
            server::conn::http1::Builder::new().serve_connection(socket, service_fn(shout)),
        );
    }
}

#[tokio::main]
async fn main() -> Outcome {
    let device = Device::open_default()?;
    let listener = device.listen("127.0.0.1:0").await?;
    let address = listener.local_addr();
    tokio::spawn(serve(listener));

    let socket = TokioIo::new(device.connect(address).await?.into_byte_stream());
    let (mut sender, connection) = client::conn::http1::handshake(socket).await?;
    let connection = tokio::spawn(connection);
    for text in ["hello".to_owned(), "a longer body ".repeat(50_000)] {
        let request = Request::post("/shout").header("host", address.to_string());
        sender.ready().await?;
        let response =
            sender.send_request(request.body(Full::<Bytes>::from(text.clone()))?).await?;
        let (status, body) = (response.status(), response.collect().await?.to_bytes());
        assert!(body == text.to_ascii_uppercase());
        println!("{status}: {} bytes", body.len());
    }
    drop(sender);
    Ok(connection.await??)
}
