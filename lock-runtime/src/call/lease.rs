//! A body's view of its hold.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use smallvec::SmallVec;

use crate::clock::Moment;
use crate::engine::Claim;
use crate::store::Mode;

pub(super) type Claims = SmallVec<[Arc<Claim>; 1]>;

/// The fencing token of a hold, and whether the hold still stands.
///
/// A clone does not keep the lock: it reports the end of the hold, as it would a loss.
pub struct Lease {
    /// In key order. Once a body can see them they are granted, and there is at least one.
    pub(super) claims: Claims,
}

impl Lease {
    /// The key, without its namespace. Of several keys, the first in byte order.
    pub fn key(&self) -> &str {
        self.claims[0].name()
    }

    /// The fencing token for [`key`](Self::key). For an exclusive hold it is positive, and above
    /// that of every earlier hold of the key in the same store.
    pub fn token(&self) -> i64 {
        token(&self.claims[0])
    }

    /// The fencing token for one of the hold's keys, or `None` for any other key.
    pub fn token_for(&self, key: impl Display) -> Option<i64> {
        self.position(&key.to_string())
            .map(|place| token(&self.claims[place]))
    }

    /// Each key with its fencing token, in byte order.
    pub fn tokens(&self) -> impl Iterator<Item = (&str, i64)> {
        self.claims.iter().map(|claim| (claim.name(), token(claim)))
    }

    /// Whether the hold is certain at this moment. Once false, it stays false.
    pub fn is_held(&self) -> bool {
        self.ended(Moment::now()).is_none()
    }

    /// How long the hold is certain without another renewal.
    pub fn remaining(&self) -> Duration {
        let now = Moment::now();
        let ends = self.claims.iter().map(|claim| claim.held_until(now));
        ends.min().flatten().map_or(Duration::ZERO, |end| end - now)
    }

    /// Completes when the lease is lost or the hold ends. Cancelling it changes nothing.
    pub async fn lost(&self) {
        self.any(|claim| claim.held_until(Moment::now()).is_none())
            .await;
    }

    /// Each key with its namespace, and its token.
    #[allow(dead_code, reason = "the fence needs a SQL feature")]
    pub(crate) fn fences(&self) -> impl Iterator<Item = (&str, i64)> {
        self.claims.iter().map(|claim| (&*claim.key, token(claim)))
    }

    #[allow(dead_code, reason = "the fence needs a SQL feature")]
    pub(crate) fn mode(&self) -> Mode {
        self.claims[0].intent.terms.mode
    }

    pub(super) fn position(&self, key: &str) -> Option<usize> {
        self.claims
            .binary_search_by(|claim| claim.name().cmp(key))
            .ok()
    }

    /// The first claim whose lease is over.
    #[inline]
    pub(super) fn ended(&self, now: Moment) -> Option<&Arc<Claim>> {
        self.claims
            .iter()
            .find(|claim| claim.held_until(now).is_none())
    }

    /// Completes when any claim passes the test.
    pub(super) async fn any(&self, test: fn(&Claim) -> bool) {
        let passes = move |claim: &Claim| test(claim).then_some(());
        if let [claim] = &self.claims[..] {
            return claim.watch(passes).await;
        }
        let mut watches = FuturesUnordered::new();
        for claim in &self.claims {
            watches.push(claim.watch(passes));
        }
        watches.next().await;
    }
}

impl Clone for Lease {
    #[inline]
    fn clone(&self) -> Self {
        // The general clone of a `SmallVec` costs many times that of one claim.
        let claims = match &self.claims[..] {
            [claim] => Claims::from_buf([Arc::clone(claim)]),
            _ => self.claims.clone(),
        };
        Self { claims }
    }
}

fn token(claim: &Claim) -> i64 {
    let token = claim.token();
    token.expect("a lease is handed out only once its claims are granted")
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("tokens", &self.tokens().collect::<Vec<_>>())
            .field("remaining", &self.remaining())
            .finish()
    }
}
