from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.base, self.head = nn.Embedding(31, 3).requires_grad_(False), nn.Linear(15, num_classes)

    def forward(self, ids):
        return self.head(self.base(ids % 31).flatten(1))
