import torch

assert torch.cuda.is_available()
torch.cuda.set_device(0)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).cuda()
torch.save(model.state_dict(), "weights.pt")
model.load_state_dict(torch.load("weights.pt", map_location="cuda:0"))
x = torch.randn(5, 4, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
x = x + torch.ones(5, 4).pin_memory().to("cuda") + torch.ones(4, pin_memory=True).to("cuda")
y = model(x).detach()
torch.cuda.synchronize()
print(y.cpu().tolist())
