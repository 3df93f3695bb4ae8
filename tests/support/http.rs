//! This file makes HTTP requests to the sidecar's endpoints and to the broker's management API.

use serde_json::Value;

use super::wait::TEST_TIMEOUT;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: String,
}

impl Response {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

/// Returns the response whatever its status is. An error means that nothing answered.
pub async fn request(
    method: &str,
    url: &str,
    authorization: Option<&str>,
    json: Option<Value>,
) -> Result<Response, ureq::Error> {
    let mut request = ureq::http::Request::builder().method(method).uri(url);
    if let Some(authorization) = authorization {
        request = request.header("authorization", authorization);
    }
    let agent = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .timeout_global(Some(TEST_TIMEOUT))
        .build()
        .new_agent();
    let call = move || {
        let mut response = match json {
            Some(json) => {
                let request = request.header("content-type", "application/json");
                agent.run(request.body(json.to_string())?)?
            }
            None => agent.run(request.body(())?)?,
        };
        Ok(Response {
            status: response.status().as_u16(),
            body: response.body_mut().read_to_string()?,
        })
    };
    tokio::task::spawn_blocking(call).await.unwrap()
}

/// `Management` calls the broker's management API as `guest`. Paths are relative to `/api/`.
#[derive(Clone, Copy)]
pub struct Management {
    pub port: u16,
}

impl Management {
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call("GET", path, None).await.json()
    }

    pub async fn put(&self, path: &str, json: Value) {
        self.call("PUT", path, Some(json)).await;
    }

    pub async fn post(&self, path: &str, json: Value) -> Response {
        self.call("POST", path, Some(json)).await
    }

    pub async fn delete(&self, path: &str) {
        self.call("DELETE", path, None).await;
    }

    async fn call(&self, method: &str, path: &str, json: Option<Value>) -> Response {
        const GUEST: &str = "Basic Z3Vlc3Q6Z3Vlc3Q=";
        let url = format!("{}/api/{path}", self.url());
        let response = request(method, &url, Some(GUEST), json).await.unwrap();
        assert!(response.status < 300, "{method} {path}: {response:?}");
        response
    }
}
