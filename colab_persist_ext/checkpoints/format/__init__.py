"""What a checkpoint consists of: chunks, packs, trees and manifests."""
