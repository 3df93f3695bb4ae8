//! Serves the API's calls for policies.

use axum::body::Bytes;
use axum::extract::Path;
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;

use super::error::{HttpError, Result};
use super::query::Query;
use crate::admin::Admin;
use crate::admin::policies::PolicyListing;
use crate::policy::Policy;

const NO_POLICY: &str = "No policy has this name";

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct PolicyPath {
    name: String,
}

/// Lists the policies by name.
#[utoipa::path(get, path = "/policies", operation_id = "listPolicies",
    responses((status = OK, body = PolicyListing, description = "Every policy")))]
pub async fn list(admin: Extension<Admin>, _: Query) -> Json<PolicyListing> {
    Json(admin.policies())
}

/// Shows one policy.
#[utoipa::path(get, path = "/policies/{name}", operation_id = "getPolicy", params(PolicyPath),
    responses((status = OK, body = Policy, description = "The policy"),
        (status = NOT_FOUND, body = HttpError, description = NO_POLICY)))]
pub async fn show(
    admin: Extension<Admin>,
    path: Path<PolicyPath>,
    _: Query,
) -> Result<Json<Policy>> {
    Ok(Json(admin.policy(&path.name)?))
}

/// Stores a policy, in place of any that has its name.
#[utoipa::path(put, path = "/policies/{name}", operation_id = "setPolicy", params(PolicyPath),
    request_body = Policy,
    responses((status = OK, body = Policy, description = "The policy is in force on every instance")))]
pub async fn set(
    admin: Extension<Admin>,
    path: Path<PolicyPath>,
    _: Query,
    body: Bytes,
) -> Result<Json<Policy>> {
    let policy = Policy::parse(&body).map_err(HttpError::bad_request)?;
    Ok(Json(admin.set_policy(&path.name, policy).await?))
}

/// Deletes a policy.
#[utoipa::path(delete, path = "/policies/{name}", operation_id = "deletePolicy", params(PolicyPath),
    responses((status = OK, body = Policy, description = "The policy that was deleted"),
        (status = NOT_FOUND, body = HttpError, description = NO_POLICY)))]
pub async fn delete(
    admin: Extension<Admin>,
    path: Path<PolicyPath>,
    _: Query,
) -> Result<Json<Policy>> {
    Ok(Json(admin.delete_policy(&path.name).await?))
}
