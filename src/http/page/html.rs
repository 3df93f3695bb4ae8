//! Builds the page's responses and links, and the page that shows an error.

use askama::Template;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};

use crate::http::error::HttpError;

#[derive(Template)]
#[template(path = "problem.html")]
pub struct ErrorPage {
    error: HttpError,
}

pub type Result<T> = std::result::Result<T, ErrorPage>;

impl<E: Into<HttpError>> From<E> for ErrorPage {
    fn from(error: E) -> Self {
        let error = error.into();
        Self { error }
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        (self.error.status, render(&self)).into_response()
    }
}

pub fn render(page: &impl Template) -> Response {
    match page.render() {
        Ok(html) => Html(html).into_response(),
        Err(error) => HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, error).into_response(),
    }
}

/// Returns the address of the overview with these query parameters.
pub fn overview_link(parameters: Vec<(&str, String)>) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    format!("/?{}", query.extend_pairs(parameters).finish())
}
