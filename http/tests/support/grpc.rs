//! A gRPC method whose messages are plain bytes, so that it needs no code generator.

use bytes::{Buf, BufMut, Bytes};
use std::convert::Infallible;
use tonic::{
    Request, Response, Status,
    body::Body,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::Channel,
};
use tower::{service_fn, util::BoxCloneService};

#[derive(Clone, Copy)]
struct Plain;

impl Codec for Plain {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Plain {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, to: &mut EncodeBuf<'_>) -> Result<(), Status> {
        to.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Plain {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}

/// What generated code would make of a unary `handler`.
pub fn service<F: Future<Output = Bytes> + Send + 'static>(
    handler: impl Fn(Request<Bytes>) -> F + Clone + Send + 'static,
) -> BoxCloneService<http::Request<Body>, http::Response<Body>, Infallible> {
    let method = service_fn(move |request| {
        let reply = handler(request);
        async { Ok(Response::new(reply.await)) }
    });
    BoxCloneService::new(service_fn(move |request| {
        let method = method.clone();
        async { Ok(tonic::server::Grpc::new(Plain).unary(method, request).await) }
    }))
}

pub async fn call(channel: Channel, message: Bytes) -> Result<Bytes, Status> {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.map_err(|error| Status::from_error(error.into()))?;
    let path = http::uri::PathAndQuery::from_static("/test.Plain/Call");
    Ok(client.unary(Request::new(message), path, Plain).await?.into_inner())
}
