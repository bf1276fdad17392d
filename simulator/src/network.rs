//! Links between nodes. Like TCP, each direction is ordered, and loses only its end.

use std::collections::{BTreeMap, VecDeque};

use replication::Message;

use crate::NodeId;
use crate::guest::Guest;
use crate::runtime::Payload;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Frame {
    Protocol(Message<Payload>),
    /// To a joiner.
    State(Guest),
    /// To the primary, which repairs the sender.
    Mismatch,
    End,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Network {
    /// By sender and receiver. A pipe exists for as long as its receiver reads it.
    pipes: BTreeMap<(NodeId, NodeId), VecDeque<Frame>>,
}

impl Network {
    pub fn connect(&mut self, a: NodeId, b: NodeId) {
        self.pipes.insert((a, b), VecDeque::new());
        self.pipes.insert((b, a), VecDeque::new());
    }

    /// Every pipe: its sender, its receiver, and the frames on their way.
    pub fn pipes(&self) -> impl Iterator<Item = (NodeId, NodeId, &VecDeque<Frame>)> {
        self.pipes.iter().map(|(&(from, to), frames)| (from, to, frames))
    }

    pub fn reads(&self, node: NodeId, from: NodeId) -> bool {
        self.pipes.contains_key(&(from, node))
    }

    pub fn send(&mut self, from: NodeId, to: NodeId, frame: Frame) {
        if let Some(pipe) = self.pipes.get_mut(&(from, to))
            && pipe.back() != Some(&Frame::End)
        {
            pipe.push_back(frame);
        }
    }

    pub fn receive(&mut self, from: NodeId, to: NodeId) -> Option<Frame> {
        self.pipes.get_mut(&(from, to))?.pop_front()
    }

    pub fn close(&mut self, node: NodeId, peer: NodeId) {
        self.send(node, peer, Frame::End);
        self.pipes.remove(&(peer, node));
    }

    /// Loses all that is on its way, and resets the link at the receiver.
    pub fn cut(&mut self, from: NodeId, to: NodeId) {
        if let Some(pipe) = self.pipes.get_mut(&(from, to)) {
            *pipe = VecDeque::from([Frame::End]);
        }
    }

    pub fn close_all(&mut self, node: NodeId) {
        let peers: Vec<_> =
            self.pipes.keys().filter(|key| key.1 == node).map(|key| key.0).collect();
        peers.into_iter().for_each(|peer| self.close(node, peer));
    }

    /// Loses all that `node` has sent and its peers have not read. If `silent`, they see no reset.
    pub fn crash(&mut self, node: NodeId, silent: bool) {
        self.pipes.retain(|&(from, to), pipe| {
            if from == node {
                pipe.clear();
                pipe.extend((!silent).then_some(Frame::End));
            }
            to != node
        });
    }
}
